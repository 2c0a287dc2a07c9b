"""`paceline demo`."""

import re

import pytest
from launches import run

from paceline.cli import demo
from paceline.cli.main import main


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"short", "at least 1,000"),
        ("é".encode("latin-1") * 2000, "not UTF-8"),
        ("a".encode("utf-16-le") * 2000, "NUL"),
    ],
    ids=["short", "latin-1", "utf-16"],
)
def test_demo_refuses_text_that_it_cannot_use(tmp_path, capsys, data, message):
    (tmp_path / "text").write_bytes(data)
    assert main(["demo", "--text", str(tmp_path / "text")]) == 2
    assert message in capsys.readouterr().err


def test_demo_reads_text_from_windows_as_clean_text(tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + "café\r\n".encode() * 300)
    assert demo._read(tmp_path / "text") == "café\n" * 300


def test_demo_learns_and_ends_on_equal_weights():
    done = run("demo", forking=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if "validation loss" in line]
    digests = [line.split()[-1] for line in lines if re.fullmatch(r"  .* [0-9a-f]{64}", line)]
    assert losses[0] > losses[1] > losses[2]
    assert (len(digests), len(set(digests))) == (4, 1)
    (saved,) = re.findall(r"saved at update (\d+) after a failure", done.stderr) or ["75"]
    assert re.search(rf"s after the kill, it has resumed from checkpoint_\d+ at update {saved}\n", done.stdout)
    assert sum(line.startswith("resumed from") for line in lines) == 2 and "batch/s" in done.stderr
    report = done.stdout.partition("What `paceline report` says")[2]
    assert "100 updates" in report and "process 2 was ended by SIGKILL" in report
