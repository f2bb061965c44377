"""Fixtures for every system test, and the hooks through which scripts/test shares out and counts them."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import VMM, Linux, Vmm, private_network
from harness.run import private_names


def closing_factory(kind: type[Vmm]) -> Iterator[Callable[..., Vmm]]:
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(kind(*arguments, **options))


@pytest.fixture
def spawn() -> Iterator[Callable[..., Vmm]]:
    """Vmm(...), ended after the test."""
    yield from closing_factory(Vmm)


@pytest.fixture
def clone(spawn) -> Callable[..., Vmm]:
    """A VM restored from a state and a memory file, ended after the test."""

    def restore(state: Path, memory: Path, **more) -> Vmm:
        vm = spawn()
        vm.api.restore(state, memory, **more)
        return vm

    return restore


@pytest.fixture
def boot_linux() -> Iterator[Callable[..., Linux]]:
    """Linux(...), ended after the test."""
    yield from closing_factory(Linux)


@pytest.fixture
def firecracker(tmp_path: Path) -> Path:
    """The executable under Firecracker's name."""
    link = tmp_path / "bin/firecracker"
    link.parent.mkdir()
    link.symlink_to(VMM)
    return link


@pytest.fixture
def network() -> Iterator[None]:
    """The test runs in a network namespace of its own."""
    with private_network():
        yield


@pytest.fixture
def sockets() -> Iterator[Path]:
    """The folder of the named VMs, which are the test's own and are stopped after it."""
    with private_names() as folder:
        yield folder


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--local", default="", help="which of native,kvm,linux this machine can run")
    parser.addoption("--chosen", help="the tests that need KVM belong on each of these beds, and the rest nowhere")
    parser.addoption("--whole", action="store_true", help="heed the markers also_on and long")
    parser.addoption("--place", help='run only the tests that belong "here", or on this bed')
    parser.addoption(
        "--tally", type=Path, help="list each test's outcome in this file; or, if only collecting, its places"
    )
    parser.addoption("--claims", type=Path, help="a folder through which several runs share out the modules")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Gives the run a folder of its own, so that pytest does not remove those of other runs.

    Its sandboxes share a cache of bases that starts empty. A base holds nothing of any test."""
    if not config.option.basetemp:
        config.option.basetemp = tempfile.mkdtemp(prefix="vmm-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, config.option.basetemp, ignore_errors=True))
    os.environ["VMM_CACHE_DIR"] = f"{config.option.basetemp}/bases"


def marked_beds(item: pytest.Item, marker: str) -> list[str]:
    return [bed for mark in item.iter_markers(marker) for bed in mark.args]


def places(item: pytest.Item) -> list[str]:
    option, only = item.config.option, marked_beds(item, "only_on")
    need = next((name for name in ("only_on", "emulated", "linux", "kvm") if item.get_closest_marker(name)), "native")
    if option.chosen:
        return [bed for bed in option.chosen.split(",") if need != "native" and (bed in only or not only)]
    emulated = "amd-smp" if item.get_closest_marker("parallel") else "amd"
    first = only or ["here" if need in option.local.split(",") else emulated]
    if not option.whole:
        return first
    return [] if item.get_closest_marker("long") else list(dict.fromkeys(first + marked_beds(item, "also_on")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.place:
        items[:] = [item for item in items if config.option.place in places(item)]
    if config.option.tally and config.option.collectonly:
        config.option.tally.write_text("".join(f"{place} {item.path}\n" for item in items for place in places(item)))


@functools.cache
def claim(marker: Path) -> bool:
    try:
        marker.mkdir()
    except FileExistsError:
        return False
    return True


def pytest_runtest_protocol(item: pytest.Item) -> bool | None:
    """Passes over a module that another run began first."""
    claims = item.config.option.claims
    return True if claims and not claim(claims / item.nodeid.partition("::")[0].replace("/", "-")) else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> pytest.TestReport:
    report = yield
    if report.failed and item.config.option.chosen:  # the end of such a run may be hours away
        item.config.get_terminal_writer().line(f"\n{item.nodeid}\n{report.longreprtext}")
    if item.config.option.tally and (report.when == "call" or not report.passed):
        with open(item.config.option.tally, "a") as tally:
            print(report.outcome, f"tests/{item.nodeid}", f"({item.config.option.place})", file=tally)
    return report
