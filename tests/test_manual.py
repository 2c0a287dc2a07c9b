"""The manual's code runs and prints what its pages say, and its lists are complete."""

import ast
import re

import manual
import pytest
from manual import ROOT

import paceline

DOCS = ROOT / "docs"
PAGES = [DOCS / name for name in ("tutorial.md", "data.md", "training.md", "checkpoints.md")]
PAGES += sorted(DOCS.glob("how-to/*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_prints_what_it_shows(page, tmp_path, request):
    assert "```console\n$ " in page.read_text()
    bucket = request.getfixturevalue("bucket") if page.stem == "spot-machines" else None
    manual.follow(page, tmp_path, bucket)


def test_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in DOCS.glob("reference/*.md"))
    shown = set(re.findall(r"^::: paceline\.(?:\w+\.)?(\w+)$", pages, re.MULTILINE))
    modules = paceline, paceline.big_modeling, paceline.compat, paceline.hooks, paceline.tracking
    assert {name for module in modules for name in module.__all__} - shown == {"__version__"}


def words(node):
    """The text of a string in the source, with `…` for what is filled in."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(words, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "…"


@pytest.fixture(scope="module")
def source():
    return [node for file in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]


def listed_warnings():
    """The category of each row, and the words by which it quotes the message."""
    sections = re.findall(r"^## (\w+Warning)\n(.*?)(?=^## |\Z)", (DOCS / "warnings.md").read_text(), re.S | re.M)
    return [(category, quote) for category, rows in sections for quote in re.findall(r"^\| `(.+?)` \|", rows, re.M)]


def test_each_listed_warning_is_in_the_source(source):
    texts = "\n".join(words(node) for node in source if isinstance(node, ast.JoinedStr | ast.Constant))
    assert [quote for _, quote in listed_warnings() if quote not in texts] == []


def test_each_warning_is_listed(source):
    """This cannot follow a message that is made elsewhere, and passed to `warn` whole or nearly so."""
    assigned = [node for node in source if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)]
    constants = {node.targets[0].id: words(node.value) for node in assigned if node.targets[0].id.isupper()}
    calls = [node for node in source if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "warn"]
    listed = listed_warnings()
    missing = []
    for message, category in (call.args for call in calls):
        text = constants.get(getattr(message, "id", ""), words(message))
        if len(text.split()) > 3 and not any(kind == category.id and quote in text for kind, quote in listed):
            missing.append((category.id, text))
    assert len(calls) > 100 and missing == [], "Add these to docs/warnings.md."


README_SETUP = """
import torch
from torch.nn.functional import mse_loss as criterion
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(80, 8), torch.randn(80, 1))
loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
model = torch.nn.Linear(8, 1)
model.register_forward_hook(lambda *_: print(".", end=""))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


def test_readme_loop_trains_and_resumes(tmp_path):
    diff = re.search(r"```diff\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    for name, loop in zip(("plain.py", "ported.py"), manual.sides(diff), strict=True):
        (tmp_path / name).write_text(f"{README_SETUP}{loop}print(model.weight.tolist())")
    plain, first, second = (manual.run(f"python {name}.py", tmp_path) for name in ("plain", "ported", "ported"))
    assert [printed.index("[") for printed in (plain, first, second)] == [120, 120, 20]
    assert first.lstrip(".") == second.lstrip(".")
