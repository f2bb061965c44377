"""Sustained rates under a rate limiter, as a percentage of its setting."""

import functools

from .core import Benchmark, Subject
from .disk import BLOCK, Load
from .traffic import ETHERNET_HEADER, net

RATE = 200  # requests a second
BUCKET = 20  # requests, which pass at once since the bucket starts full
COUNT = 4 * RATE + BUCKET
FRAME = 1000


def limited(device: str, bucket: str, subject: Subject) -> dict:
    # Whether a frame's 12-byte virtio header is charged makes a difference of about 1%.
    tokens = 1 if bucket == "ops" else BLOCK if device == "disk" else FRAME + len(ETHERNET_HEADER)
    limiter = {bucket: {"size": BUCKET * tokens, "refill_time": 1000 * BUCKET // RATE}}
    count = int((COUNT + 0.5) / subject.scale)  # the same at any scale
    if device == "disk":
        result = Load("limited", "read", BLOCK, 8, count).in_guest(subject, rate_limiter=limiter)
    elif device == "net_send":
        result = net("limited", "send", FRAME, count, subject, tx_rate_limiter=limiter)
    else:
        result = net("limited", "receive", FRAME, count, subject, rx_rate_limiter=limiter)
    return {f"limit_{device}_{bucket}_percent": result["limited_per_s"] * (1 - BUCKET / COUNT) / RATE * 100}


BENCHMARKS = [
    Benchmark(f"limit_{device}_{bucket}", functools.partial(limited, device, bucket), 1, guest="io")
    for device in ("disk", "net_send", "net_receive")
    for bucket in ("ops", "bandwidth")
]
