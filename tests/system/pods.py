"""Pods as Kubernetes's CRI asks for them, and their networks as a CNI plug-in leaves them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from containers import CRI, Container, Runtime, config, namespaces
from harness.host import ip

IDLE = "trap 'echo term; exit 7' TERM; echo ready; while :; do sleep 1000 & wait; done"


class Network(NamedTuple):
    """Two namespaces with a link between them, and no route out."""

    inside: Path  # for the pod, with the interface net1
    outside: Path  # with the interface peer


@contextlib.contextmanager
def pod_network(name: str = "pod") -> Iterator[Network]:
    inside, outside = (Path(f"/run/netns/vmm-{name}-{side}-{os.getpid()}") for side in ("in", "out"))
    ip(f"netns add {inside.name}", f"netns add {outside.name}")
    try:
        ip(
            f"link add peer mtu 1400 type veth peer name net1 address 02:00:00:00:00:07 mtu 1400 netns {inside}",
            "link set peer up",
            "address add 192.0.2.1/24 dev peer",
            "address add 2001:db8::1/64 dev peer nodad",
            "address add 198.51.100.1/32 dev peer",
            inside=outside,
        )
        ip(
            "link set lo up",
            "link set net1 up",
            "address add 192.0.2.2/24 dev net1",
            "address add 2001:db8::2/64 dev net1 nodad",
            "route add default via 192.0.2.1 mtu 1300",
            "route add default via 2001:db8::1",
            inside=inside,
        )
        yield Network(inside, outside)
    finally:
        ip(f"netns delete {inside.name}", f"netns delete {outside.name}")


def start_pod(runtime: Runtime, name: str, network: Network) -> Container:
    marks = {CRI + "container-type": "sandbox", CRI + "sandbox-memory": str(128 << 20), CRI + "sandbox-cpu-quota": "0"}
    linux = {"namespaces": namespaces(network=network.inside)}
    pod = runtime.start(name, config(IDLE, linux=linux, annotations=marks, hostname="pod"))
    pod.expect("ready")
    return pod


def member(pod: Container, script: str = IDLE, share_pid: bool = False, linux: dict | None = None, **more) -> dict:
    kinds = {"network": "net", "ipc": "ipc", "uts": "uts"} | ({"pid": "pid"} if share_pid else {})
    shared = namespaces(**{kind: f"/proc/{pod.pid}/ns/{file}" for kind, file in kinds.items()})
    marks = {CRI + "container-type": "container", CRI + "sandbox-id": pod.name}
    return config(script, linux={"namespaces": shared} | (linux or {}), annotations=marks, **more)
