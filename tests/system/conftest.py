"""Fixtures for every system test, and the hooks through which scripts/test shares out and counts them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import VMM, Linux, Vmm, private_network


def closing_factory(kind: type[Vmm]) -> Iterator[Callable[..., Vmm]]:
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(kind(*arguments, **options))


@pytest.fixture
def spawn() -> Iterator[Callable[..., Vmm]]:
    """Vmm(...), ended after the test."""
    yield from closing_factory(Vmm)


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


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--beds", help="run only tests that need one of these: native,kvm,linux,emulated")
    parser.addoption(
        "--tally", type=Path, help="list each test's outcome in this file; or, if only collecting, its bed"
    )
    parser.addoption("--claims", type=Path, help="a folder through which several runs share out the modules")


def bed(item: pytest.Item) -> str:
    return next((name for name in ("emulated", "linux", "kvm") if item.get_closest_marker(name)), "native")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.beds:
        items[:] = [item for item in items if bed(item) in config.option.beds.split(",")]
    if config.option.tally and config.option.collectonly:
        config.option.tally.write_text("".join(f"{bed(item)} {item.path}\n" for item in items))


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
    if item.config.option.tally and (report.when == "call" or not report.passed):
        with open(item.config.option.tally, "a") as tally:
            print(report.outcome, f"tests/{item.nodeid}", file=tally)
    return report
