"""Runs the benchmarks on the machine that it finds itself on. scripts/bench chooses that machine."""

import argparse
import dataclasses
import fnmatch
import json
import math
import os
import platform
import random
import re
import resource
import shutil
import statistics
import tempfile
from pathlib import Path

from harness import BUILD, GUEST, VMM

from . import disk, fork, limits, linux, programs, scale, start, traffic
from .chart import chart
from .core import Benchmark, Subject

USUAL = [each for module in (start, fork, disk, traffic, limits, linux, programs) for each in module.BENCHMARKS]
ALL = USUAL + scale.BENCHMARKS
COST = r"_(ms|us|kib|kib_each|exits|cpu_percent)$"


def parse_arguments() -> tuple[argparse.Namespace, list[Benchmark]]:
    parser = argparse.ArgumentParser(
        "scripts/bench",
        allow_abbrev=False,
        description="Measures vmm, a Firecracker-compatible peer and the host's own limit in interleaved runs.",
        epilog=f"Benchmarks: {' '.join(each.name for each in ALL)}. The last three run only when named. "
        "exec, function, idle_containers, image, jail, net_slots, run and share are programs apart: "
        "name one first, followed by its own arguments.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a benchmark, or a pattern such as 'disk_*'")
    parser.add_argument("--peer", type=Path, metavar="PATH", help="another VMM's executable")
    parser.add_argument("--baseline", type=Path, metavar="PATH", help="another build of vmm, such as the last release")
    parser.add_argument("--runs", type=int, help="how often to run each benchmark")
    parser.add_argument("--scale", type=float, help="multiplies the work in each run (default: 1, or 0.05 if emulated)")
    parser.add_argument(
        "--stand-in",
        action="store_true",
        help="only the IO benchmarks, on this processor with a stand-in for KVM; a peer must be dynamically linked",
    )
    parser.add_argument("--guests", help=argparse.SUPPRESS)  # the kinds that this bed is to run
    parser.add_argument("--count", action="store_true", help=argparse.SUPPRESS)  # only tells how many it would run
    parser.set_defaults(bed=os.environ.get("VMM_BED"), scratch=os.environ.get("VMM_SCRATCH"))
    options = parser.parse_args()
    options.scale = options.scale or (0.05 if options.bed == "emulated" else 1)
    for other in filter(None, (options.peer, options.baseline)):
        if not other.is_file() or not os.access(other, os.X_OK):
            parser.error(f"{other} is not an executable")
    for name in options.names:
        if not fnmatch.filter((each.name for each in ALL), name):
            parser.error(f"no benchmark is named {name}; see --help")
    chosen = [each for each in ALL if any(fnmatch.fnmatch(each.name, name) for name in options.names)] or USUAL
    if options.stand_in and options.names and any(each.guest != "io" for each in chosen):
        parser.error("--stand-in runs only the disk_*, net_*, vsock_* and limit_* benchmarks")
    return options, [each for each in chosen if each.guest in options.guests.split(",")]


def make_subjects(options: argparse.Namespace, scratch: Path) -> list[Subject]:
    """Each runs from a copy, so that all start from the same filesystem. The guests are in its cache for all."""
    for guest in (*BUILD.glob("tests/guests/*.elf"), GUEST / "vmlinux"):
        guest.read_bytes()
    ours = BUILD / "tests/bench/bench_vmm" if options.stand_in else VMM
    subjects = [Subject("vmm", Path(shutil.copy(ours, scratch / "vmm")), scratch, options.scale, options.stand_in)]
    for name, binary in ("baseline", options.baseline), ("peer", options.peer):
        if binary:
            (scratch / name).mkdir()
            copy = Path(shutil.copy(binary, scratch / name))
            subjects.append(dataclasses.replace(subjects[0], name=name, binary=copy))
    if options.peer:
        subjects.append(dataclasses.replace(subjects[-1], name="peer_uring", io_engine="Async"))
    return subjects


def run(benchmark: Benchmark, subjects: list[Subject], runs: int) -> dict[str, dict[str, list[float]]]:
    """Returns the samples by figure and column."""
    names = ("baseline", *benchmark.subjects)
    turns = [(each.name, benchmark.measure, each) for each in subjects if each.name in names]
    turns += [("limit", benchmark.limit, subjects[0])] if benchmark.limit else []
    samples = {}
    for _ in range(runs):
        random.shuffle(turns)  # so that none always follows the same one's teardown
        for column, measure, subject in turns:
            for figure, value in measure(subject).items():
                samples.setdefault(figure, {}).setdefault(column, []).append(value)
    return samples


def summarise(figure: str, samples: dict[str, list[float]]) -> dict:
    """p99 is at the bad end, and `advantage` is over the peer's best setting: above 1 when vmm is better."""
    is_rate = figure.endswith("_per_s")
    summary = {}
    for column, values in samples.items():
        p99 = sorted(values, reverse=is_rate)[math.ceil(0.99 * len(values)) - 1]
        summary[column] = {"median": statistics.median(values), "p99": p99, "samples": values}
    ours, theirs = summary["vmm"]["median"], [summary[name]["median"] for name in summary if name.startswith("peer")]
    if theirs and ours and (is_rate or re.search(COST, figure)):
        summary["advantage"] = ours / max(theirs) if is_rate else min(theirs) / ours
    return summary


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_row(figure: str, cells: list[str], advantage: str) -> None:
    print(f"{figure:<36}", *(f"{cell:>17}" for cell in cells), f"{advantage:>9}", sep=" | ", flush=True)


def main() -> None:
    options, benchmarks = parse_arguments()
    if options.count:
        print(len(benchmarks))
    if options.count or not benchmarks:
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if len(os.sched_getaffinity(0)) == 1:  # or a busy guest keeps the stopwatch waiting for the rest of its time slice
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    host = f"{options.bed} KVM, {processor}, {os.cpu_count()} CPUs, Linux {platform.release()}"
    report, output = {"host": host, "scale": options.scale, "figures": {}}, BUILD / f"bench-{options.bed}.json"
    print(f"{host}, scale {options.scale}")
    with tempfile.TemporaryDirectory(dir=options.scratch, prefix="vmm-bench-") as scratch:
        subjects = make_subjects(options, Path(scratch))
        columns = [each.name for each in subjects] + ["limit"]
        print_row("median (p99)", columns, "advantage")
        for benchmark in benchmarks:
            for figure, samples in run(benchmark, subjects, options.runs or benchmark.runs).items():
                report["figures"][figure] = row = summarise(figure, samples)
                cells = [
                    f"{number(row[name]['median'])} ({number(row[name]['p99'])})" if name in row else ""
                    for name in columns
                ]
                print_row(figure, cells, f"{row['advantage']:.2f}" if "advantage" in row else "")
            output.write_text(json.dumps(report, indent=1) + "\n")
    print(f"The samples are in {output}")
    advantages = {figure: row["advantage"] for figure, row in report["figures"].items() if row.get("advantage")}
    if advantages:
        output.with_suffix(".svg").write_text(chart(advantages, host))
        print(f"A chart is in {output.with_suffix('.svg')}")


main()
