"""The project's own checks can fail."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import REPOSITORY, TIMEOUT


def script(name: str, *arguments: object, **options) -> subprocess.CompletedProcess:
    command = [REPOSITORY / "scripts" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


@pytest.mark.parametrize(
    "file, header, objection",
    [
        ("devices/block.c", "devices/virtio/queue.h", None),
        ("devices/net/tap.c", "devices/net/net.h", None),
        ("src/sandbox/job.c", "agent/protocol.h", None),
        ("src/cli/main.c", "container/runtime.h", None),
        ("src/container/create.c", "cli/options.h", None),
        ("src/cli/run/run.c", "agent/protocol.h", "later layer"),
        ("api/routes.c", "container/runtime.h", "later layer"),
        ("src/container/create.c", "sandbox/job.h", "only through vmm.h"),
        ("src/sandbox/job.c", "vm/vm.h", "only through vmm.h"),
        ("src/base/log.c", "memory/memory.h", "later layer"),
        ("devices/virtio/queue.c", "devices/block.h", "later layer"),
        ("devices/block.c", "kvm/kvm.h", "knows KVM"),
        ("devices/block.c", "devices/net/net.h", "knows another"),
        ("api/routes.c", "vm/vm.h", "only through vmm.h"),
        ("api/routes.c", "src/vm/vm.h", "only through vmm.h"),
        ("api/routes.c", "../src/vm/vm.h", "from the root"),
        ("src/agent/main.c", "cli/flags.h", "only src/base"),
        ("src/stray/file.c", "stdio.h", "no layer"),
    ],
)
def test_layer_check(tmp_path: Path, file, header, objection):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f'#include "{header}"\n')
    done = script("check-layers", tmp_path)
    assert done.returncode == (1 if objection else 0)
    assert (objection or "") in done.stderr


def test_libmicrohttpd_with_another_checksum_is_refused(tmp_path: Path):
    (tmp_path / "source.tar.xz").write_text("not the pinned source")
    done = script("build-libmicrohttpd", tmp_path / "source.tar.xz", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert done.returncode == 1
    assert "SHA-256" in done.stderr and done.stdout == ""
