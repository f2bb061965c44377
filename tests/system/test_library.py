"""libvmm.a as an embedder meets it: its symbols, its header, and the programs of tests/library."""

import re
from pathlib import Path

import pytest
from harness import BUILD, REPOSITORY, TIMEOUT, attempt, sh, small_guest

PROGRAMS = BUILD / "tests/library"
HEADERS = REPOSITORY / "include"

# What ends the process, uses a stdio stream, reads the environment or keeps hidden state in libc.
FORBIDDEN = re.compile(
    r"_{0,2}(exit|_Exit|quick_exit|atexit|abort|assert_fail|v?errx?|v?warnx?|error|perror|v?syslog"
    r"|std(in|out|err)|f(d|re)?open|v?f?printf|f?puts|f?putc|putchar|fwrite|fread|fflush"
    r"|environ|(secure_)?getenv|setenv|putenv|signal|strerror|strtok|s?rand|s?random|localtime|gmtime"
    r"|chdir|umask|setlocale|fork|system)(64)?(_chk)?"
)


def breaches(archive: Path) -> set[str]:
    """The symbols that break the library's rules."""
    found = set()
    for line in sh("nm", "--format=sysv", archive).splitlines():
        if line.count("|") != 6:
            continue
        name, _, kind, _, _, _, section = (part.strip() for part in line.split("|"))
        if section == "*UND*":
            wrong = FORBIDDEN.fullmatch(name)
        else:
            writable = re.match(r"\.bss|\.data(?!\.rel\.ro)|\*COM\*", section)
            wrong = writable or (kind.isupper() and not name.startswith("vmm_"))
        if wrong:
            found.add(name)
    return found


def test_the_archive_keeps_the_rules():
    assert breaches(BUILD / "libvmm.a") == set()


def test_each_kind_of_breach_would_be_seen(tmp_path):
    source = """#include <stdio.h>
        #include <stdlib.h>
        static int zero, one = 1;
        int unprefixed(void) { return zero++ + one++; }
        void vmm_fine(void) { perror(getenv("x")); exit(1); }"""
    sh("cc", "-xc", "-c", "-o", tmp_path / "bad.o", "-", input=source)
    assert breaches(tmp_path / "bad.o") == {"zero", "one", "unprefixed", "perror", "getenv", "exit"}


def declared() -> set[str]:
    text = (HEADERS / "vmm.h").read_text()
    text += "".join((HEADERS / name).read_text() for name in re.findall(r'#include "(.+)"', text))
    text += (HEADERS / "vmm_fork.h").read_text()
    return set(re.findall(r"^\w.*\b(vmm_\w+)\(", text, re.MULTILINE))


def test_the_archive_exports_exactly_what_the_header_declares():
    exported = sh("nm", "--extern-only", "--defined-only", "--just-symbols", BUILD / "libvmm.a").split()
    assert {name for name in exported if not name.endswith(":")} == declared()


@pytest.mark.parametrize("compiler", ["cc -xc -std=c99", "c++ -xc++ -std=c++11", "c++ -xc++ -std=c++20"])
def test_strict_c_and_cpp_link_every_function_with_only_liburing(tmp_path, compiler):
    table = ", ".join(f"(any){name}" for name in sorted(declared()))
    source = f"""#include <vmm.h>
        #include <vmm_fork.h>
        #include <stdio.h>
        typedef void (*any)(void);
        any table[] = {{ {table} }};
        int main(void) {{
            struct vmm *vm;
            struct vmm_error error;
            if (vmm_create(NULL, &vm, &error) || !vmm_start(vm, &error))
                return 1;
            puts(error.message);
            vmm_destroy(vm);
        }}"""
    strict = ["-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror", f"-I{HEADERS}"]
    sh(*compiler.split(), *strict, "-o", tmp_path / "user", "-", f"-L{BUILD}", "-lvmm", "-luring", input=source)
    assert "kernel" in sh(tmp_path / "user")


@pytest.mark.kvm
@pytest.mark.parametrize(
    ("guest", "name"),
    [
        ("probe", "a_hundred_vms_live_at_once"),
        ("probe", "a_thousand_rounds_leave_nothing_behind"),
        ("probe", "a_fork_outlasts_its_parent_and_leaves_nothing_behind"),
        ("probe", "a_crash_is_an_event"),
        ("bench", "a_tap_can_be_given_by_descriptor"),
    ],
)
def test_embedding(guest, name):
    done = attempt(PROGRAMS / "test_embed", small_guest(guest), name, timeout=6 * TIMEOUT)
    assert done.returncode == 0 and f"OK ] {name}" in done.stdout, done.stdout + done.stderr


@pytest.mark.kvm
@pytest.mark.also_on("amd-smp", "amd-6.1", "amd-5.10", "intel")
@pytest.mark.parametrize("mode", ["direct", "polled"])
def test_function_guests(mode):
    assert "OK ]" in sh(PROGRAMS / "test_function", PROGRAMS / "actor", mode)
