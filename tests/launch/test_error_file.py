"""The hook that leaves a rank's exception for its launcher. The oracle is what Python itself prints."""

import os
import subprocess
import sys

import pytest

from paceline.launch import error_file

START = "import os, subprocess, sys\nfrom paceline.launch import error_file\n"
INSTALL = "error_file.install()\n"


def run(text, path):
    command = [sys.executable, "-c", START + text]
    return subprocess.run(command, env={**os.environ, "PACELINE_ERROR_FILE": str(path)}, capture_output=True, text=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.json"


def test_exception_is_recorded_and_printed_as_without_the_hook(path):
    plain = run("pass\npass\nraise KeyError('mine') from ValueError('é')", path)
    assert error_file.read(path) is None
    hooked = run(2 * INSTALL + "raise KeyError('mine') from ValueError('é')", path)
    assert (hooked.returncode, hooked.stderr) == (1, plain.stderr)
    assert error_file.read(path)["traceback"] == plain.stderr


def test_scripts_own_hook_still_runs(path):
    done = run(f"sys.excepthook = lambda kind, *_: print('own', kind.__name__)\n{INSTALL}1 / 0", path)
    assert done.stdout == "own ZeroDivisionError\n"
    assert "ZeroDivisionError" in error_file.read(path)["traceback"]


@pytest.mark.parametrize(
    "text",
    [
        "sys.exit(3)",
        "raise KeyboardInterrupt",
        "os.wait() if os.fork() else 1 / 0",
        f"subprocess.run([sys.executable, '-c', {START + INSTALL + '1 / 0'!r}])",
    ],
    ids=["exit", "Ctrl-C", "forked child", "started child"],
)
def test_only_the_ranks_own_exception_is_recorded(path, text):
    run(INSTALL + "raise KeyError('of an earlier command')", path)
    run(INSTALL + text, path)
    assert error_file.read(path) == {}


def test_lost_connection_is_shortened_only_if_the_launcher_has_all_of_it(path):
    text = INSTALL + "raise RuntimeError('[gloo/transport/tcp/pair.cc:553] Connection closed by peer')"
    assert run(text, path).stderr == "Stopping, because the connection to another process is lost.\n"
    assert error_file.read(path)["lost_peer"]
    unseen = run(text, path.parent / "missing" / path.name)
    assert unseen.stderr.count("Traceback") == 1 and unseen.stderr.endswith("closed by peer\n")
