"""Following a page of the manual as a reader would.

| A block of | Is |
|---|---|
| `python` that begins with `# NAME.py`, or `json` after a line that ends in `` `NAME.json`: `` | Written to that file |
| `diff` | Applied to the last script |
| `console` | Run. After each `$ COMMAND` stands what it prints, where `...` is anything. |

A command that is to fail ends in `# exits with CODE`.
"""

import importlib
import re
import shlex
from pathlib import Path

import launches

import paceline.compat

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:`(\w+\.json)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
VARYING = re.compile(r"(\.\.\.\n?|\b\d+\.\d+\b|(?<=weights )[0-9a-f]{12}\b)")


def sides(hunk):
    """The text before and after a diff."""
    lines = hunk.splitlines()
    return ["".join(f"{line[1:]}\n" for line in lines if not line.startswith(other)) for other in "+-"]


def commands(page, folder):
    """Write the page's files into the folder, and give each command with its output when its turn comes."""
    script = None
    for name, language, text in BLOCK.findall(page.read_text()):
        if language == "python" and (named := re.match(r"# (\w+\.py)\n", text)):
            script = folder / named[1]
            assert not script.exists() or script.read_text() == text, f"{script.name} is not what its diffs make"
            script.write_text(text)
        elif language == "json" and name:
            (folder / name).write_text(text)
        elif language == "diff" and script:
            for old, new in map(sides, text.split("@@\n")):
                assert script.read_text().count(old) == 1, f"{script.name} does not have this once:\n{old}"
                script.write_text(script.read_text().replace(old, new))
        elif language == "console":
            yield from COMMAND.findall(text)


def run(line, folder, bucket=None):
    """What a command prints, on both streams. Its interpreters are forks, which have imported torch already."""
    words = [bucket if word == "s3://bucket/run" else word for word in shlex.split(line, comments=True)]
    variables = {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=")])
    is_client = words[:3] == ["paceline", "compat", "--"]
    program, *arguments = words[3:] if is_client else words
    arguments = {"paceline": arguments, "python": ["launch", *arguments]}[program]
    first = _import_clients if is_client else None
    done = launches.run(*arguments, env=variables, cwd=folder, forking=True, first=first, merged=True)
    code = re.search(r"# exits with (\d+)", line)
    assert done.returncode == (int(code[1]) if code else 0), f"{line}\n{done.stdout}"
    printed = done.stdout.replace(f"{folder}/", "")
    return printed.replace(bucket, "s3://bucket/run") if bucket else printed


def _import_clients():
    """Once, and not in each rank."""
    paceline.compat.activate()
    importlib.import_module("trl.trainer.sft_trainer")


def follow(page, folder, bucket=None):
    """Check each output. Other processors round otherwise, so a decimal or a digest need only repeat as on the page."""
    values = {}
    for line, shown in commands(page, folder):
        printed = run(line, folder, bucket)
        pieces = VARYING.split(shown)
        pattern = "".join(_pattern(piece) if index % 2 else re.escape(piece) for index, piece in enumerate(pieces))
        match = re.fullmatch(pattern, printed, re.DOTALL)
        assert match and printed.count("Warning:") == shown.count("Warning:"), f"{line}\n{printed}"
        for want, got in zip(pieces[1::2], match.groups(), strict=True):
            if not want.startswith("..."):
                assert values.setdefault(want, got) == got, f"{line}\n{printed}"
                assert "." not in want or abs(float(got) - float(want)) <= 0.05 * float(want), f"{line}\n{printed}"


def _pattern(piece):
    return "(.*?)" if piece.startswith("...") else r"([0-9a-f.]+)"
