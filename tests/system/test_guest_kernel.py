"""What the guest's kernel offers to test suites and build tools. One guest serves all the tests."""

import os
import shutil
import struct
from collections.abc import Callable, Iterator

import pytest
from harness import BUILD, sh
from harness.host import libraries
from harness.run import output, private_names
from images import write_files

pytestmark = pytest.mark.linux

# mov $1, %eax; mov $42, %ebx; int $0x80
EXIT_42 = bytes.fromhex("b801000000 bb2a000000 cd80")
I386_HEADER = b"\x7fELF\1\1\1".ljust(16, b"\0") + struct.pack(
    "<2H5I6H", 2, 3, 1, 0x100054, 52, 0, 0, 52, 32, 1, 0, 0, 0
)
I386_PROGRAM = I386_HEADER + struct.pack("<8I", 1, 0, 0x100000, 0, 96, 96, 5, 4096) + EXIT_42


@pytest.fixture(scope="module")
def shell(tmp_path_factory) -> Iterator[Callable[[str], str]]:
    work = write_files(tmp_path_factory.mktemp("work"), {"i386": I386_PROGRAM, "tree/file": b"packed\n" * 10000})
    sh("mkfs.erofs", "--quiet", "-zlz4", work / "packed.img", work / "tree")
    shutil.copy(BUILD / "tests/guests/linux/features", work)
    for path in [shutil.which("nft"), *libraries(shutil.which("nft"))]:
        shutil.copy(path, work)
    os.chmod(work / "i386", 0o755)
    with private_names():
        name = output("run", "--detach", "--memory", "640M", "--copy-in", ".", cwd=work).strip()
        yield lambda script: output("exec", name, "--", "sh", "-ec", script).strip()


def test_system_calls(shell):
    names = ["bpf", "fanotify", "huge-pages", "io_uring", "keys", "userfaultfd", "landlock"]
    assert shell("./features").splitlines() == [f"{name} ok" for name in names]


def test_programs_of_other_kinds(shell):
    assert shell("./i386 || echo $?") == "42"
    register = "cd /proc/sys/fs/binfmt_misc; mount -t binfmt_misc none .; echo :text:E::text::/bin/cat: >$PWD/register"
    assert shell(f"({register}); echo shown >a.text; chmod +x a.text; ./a.text") == "shown"


def test_a_compressed_image_on_a_loop_device(shell):
    assert shell("mount -t erofs -o loop,ro packed.img /mnt; uniq -c /mnt/file") == "10000 packed"


def test_devices_and_controllers(shell):
    assert shell(": <>/dev/fuse <>/dev/net/tun; stat -c %a /dev/fuse /dev/net/tun").split() == ["666", "666"]
    assert shell("cat /sys/fs/cgroup/cgroup.controllers") == "cpuset cpu io memory pids"


def test_a_bridge_routing_rules_and_nat(shell):
    script = """
        tunctl -t tap9 >/dev/null; brctl addbr br0; ip link add type veth; brctl addif br0 veth0
        ip address add 192.0.2.1/24 dev br0; ip link set br0 up; ip link set veth0 up
        ip rule add from 192.0.2.9 table 7; ip rule list | grep -c 'lookup 7'
        echo 'table ip t { chain c { type nat hook prerouting priority 0; tcp dport 81 redirect to :80; }; }' >rules
        ./ld-linux-x86-64.so.2 --library-path . ./nft -f rules
        echo served >index.html; httpd -p 192.0.2.1:80
        unshare -n sh -ec '
            nsenter -t 1 -n ip link set veth1 netns $$
            ip address add 192.0.2.2/24 dev veth1; ip link set veth1 up; wget -qO- 192.0.2.1:81'
    """
    assert shell(script).split() == ["1", "served"]
