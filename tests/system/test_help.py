"""--help comes from the option tables. The man page and the completions agree with it, and mistakes get advice."""

import os
import pty
import re
import subprocess

import pytest
from harness import REPOSITORY, VMM, sh
from harness.run import call, output, read_until


def commands() -> list[str]:
    return re.findall(r"(?m)^  (\w+) ", output("--help"))


def options_of(*command: str) -> dict[str, tuple[str, bool]]:
    """Each option's letter, and whether it takes a value."""
    rows = re.findall(r"(?m)^ {2,6}(?:(-\w), )?(--[a-z0-9-]+)( \S)?", output(*command, "--help"))
    return {name: (letter, bool(value)) for letter, name, value in rows}


def test_help_and_version_are_commands_too():
    assert {"run", "jail", "doctor", "help", "version"} <= set(commands())
    assert output("help") == output("--help") and max(map(len, output("help").splitlines())) <= 80
    assert output("version") == output("--version")
    for command in commands():
        assert f"vmm {command}" in output("help", command) == output(command, "--help")
    assert output("help", "run", "true") == output("run", "--help")
    assert output("run", "-h") == output("run", "-h", "--cpus", 2) == output("run", "--help")
    assert "--chroot-base-dir" in sh("bash", "-c", 'exec -a jailer "$0" --help', VMM)


def test_the_man_page_has_the_options_of_the_tables_and_no_others():
    path = REPOSITORY / "docs/vmm.1"
    page = sh("man", "--warnings", "-l", path, env={"MANWIDTH": "500", "PATH": "/usr/bin:/bin"})
    assert set(re.findall(r"(?m)^ +vmm ([a-z]+)", page[: page.index("DESCRIPTION")])) == set(commands())
    # What defines an option: the synopsis, and the line after each .TP.
    source = path.read_text().replace("\\-", "-")
    heads = "\n".join([source[: source.index(".SH DESCRIPTION")], *re.findall(r"(?m)^\.TP\n(.*)", source)])
    heads = re.sub(r"\\f[BRI]", "", heads)
    known = {"--help"}
    for command in [[], *([name] for name in commands())]:
        for name, (letter, takes_value) in options_of(*command).items():
            known.add(name)
            before = rf"{letter}(, |\|)" if letter else ""
            after = r"(, --[a-z-]+)* [A-Z[]" if takes_value else r"(?![a-z-])"
            assert name == "--help" or re.search(before + name + after, heads), f"{path} lacks {letter} {name}"
    assert len(known) > 70 and set(re.findall(r"--[a-z][a-z0-9-]*", page)) == known


SHELLS = {
    "bash": ("vmm.bash", '. "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _vmm; echo "${COMPREPLY[*]}"'),
    "zsh": (
        "_vmm",
        'compadd() { shift; print -l -- ${(M)@:#$PREFIX*} }; _files() { }; words=("${@:2}"); CURRENT=$#words;'
        "PREFIX=$words[-1]; () { . $1 } $1",
    ),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion(shell):
    def complete(line: str) -> set[str]:
        file, script = SHELLS[shell]
        return set(
            sh(shell, "-c", script, shell, REPOSITORY / "scripts/completion" / file, VMM, *line.split(" ")).split()
        )

    assert complete("") == complete("help ") == set(commands())
    assert complete("--") == set(options_of())
    for command in commands():
        assert complete(f"{command} --") == set(options_of(command))
    assert complete("exec --co") == {"--copy-in", "--copy-out", "--copy-out-limit"}
    assert complete("snapshot ") == {"inspect", "merge"} and {"build", "pull", "list", "remove"} <= complete("image ")
    assert complete("run -- make --") == set()
    for option in "--net", "--root-device", "--pull":
        listed = re.search(r"is not (.*)", call("run", option, "?").stderr.decode())[1]
        assert complete(f"run {option} ") == set(re.findall(r"[a-z:]+", listed)) - {"or"}


@pytest.mark.parametrize(
    ("line", "status", "ending"),
    [
        ("rnu -- true", 153, 'unknown command "rnu"; did you mean `vmm run`?'),
        ("help docter", 153, "did you mean `vmm doctor`?"),
        ("snap", 153, "did you mean `vmm snapshot`?"),
        ("images", 153, "use `vmm image list`"),
        ("frobnicate", 153, "see `vmm help`"),
        ("--no-seccomp run", 153, "a command comes before its options: vmm run [OPTIONS]"),
        ("version 2", 153, "takes no argument"),
        ("--api-socket x", 153, "vmm has no option --api-socket; did you mean --api-sock?"),
        ("run --mem 1G", 125, "did you mean --memory?"),
        ("run --rm --imgae x", 125, "did you mean --image?"),
        ("run -it --network=host", 125, "no option --network; use --net user, --net tap:NAME or --net none"),
        ("run -h box -- true", 125, "-h is short for --help, and takes no value; use --name to set the hostname"),
        ("run -ith box", 125, "use --name to set the hostname"),
        ("run -hdev true", 125, "use --name to set the hostname"),
        ("template -h box folder", 125, "use --name to set the hostname"),
        ("run --gpus all", 125, "a guest cannot have the host's devices"),
        ("exec -d web true", 125, "what is in the background lives on"),
        ("stop -t 1 web", 125, "use --grace"),
        ("logs --tail 1 web", 125, "pipe the output to tail"),
        ("ps --format x", 125, "use --json"),
        ("jail --netsn x", 1, "did you mean --netns?"),
    ],
)
def test_a_mistake_gets_advice(line, status, ending):
    done = call(*line.split())
    assert (done.returncode, done.stdout) == (status, b"") and done.stderr.decode().endswith(ending + "\n")


@pytest.mark.linux
def test_an_image_in_dockers_place_gets_advice():
    done = call("run", "--rm", "debian:12", "bash")
    assert done.returncode == 127 and done.stderr.endswith(b"put --image before its name\n")


@pytest.mark.parametrize(
    ("name", "on_terminal", "told"), [("vmm", True, True), ("vmm", False, False), ("firecracker", True, False)]
)
def test_with_no_arguments_it_serves_the_default_socket_and_tells_a_person_so(name, on_terminal, told):
    script = """mount -t tmpfs none /run; (exec -a "$1" "$0" >/dev/null) & trap "kill $!" EXIT
        until curl -s --unix-socket /run/firecracker.socket localhost; do kill -0 $!; sleep 0.02; done >&2
        echo END >&2"""
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    with subprocess.Popen(["unshare", "--mount", "bash", "-ec", script, VMM, name], stderr=writer):
        seen = read_until(reader, b"END").decode()
    os.close(reader)
    os.close(writer)
    assert "Not started" in seen
    assert bool(re.match(r"vmm: .* /run/firecracker.socket .*`vmm help`", seen)) == told
