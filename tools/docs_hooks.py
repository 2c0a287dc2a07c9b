"""What MkDocs needs to make a site of pages that are written to be read in the repository.

The README and CONTRIBUTING.md become pages, and so does each other file outside docs/ that a page links to. The names
in the API's overview become links to their docstrings.
"""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
OUTSIDE = {"index.md": ROOT / "README.md", "contributing.md": ROOT / "CONTRIBUTING.md"}
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
NAME = re.compile(r"(?<!\[)`(?:paceline\.)?([A-Za-z][\w.]*)`")
LANGUAGES = {".py": "python", ".sh": "sh"}
PREPARED = {
    "| [Loader]": "paceline.data.loader.PreparedLoader.",
    "| Optimizer": "paceline.training.optimizer.PreparedOptimizer.",
    "| Scheduler": "paceline.training.scheduler.PreparedScheduler.",
}


class ComputedExports(griffe.Extension):
    """`paceline._api` and `paceline.utils` compute their `__all__`, which a reader of the source takes for empty."""

    def on_module_members(self, *, mod, **_):
        mod.exports = mod.exports or None


def _targets(source):
    """The files that a page links to."""
    return {(source.parent / link).resolve() for link in LINK.findall(source.read_text())}


def _page_of(path):
    """Where a file of the repository is in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    pages = {source: name for name, source in OUTSIDE.items()}
    return pages.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def on_files(files, config):
    """Add the pages from outside docs/. A link to a missing file gets none, and so fails the strict build."""
    for name, source in OUTSIDE.items():
        files.append(File.generated(config, name, content=source.read_text()))
    for path in set().union(*map(_targets, [*OUTSIDE.values(), *DOCS.rglob("*.md")])):
        if path.is_file() and _page_of(path).startswith("source/"):
            listing = (
                f"# {path.relative_to(ROOT)}\n\n````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n"
            )
            files.append(File.generated(config, _page_of(path), content=listing))


def on_page_markdown(markdown, page, **_):
    """Point each link at its file's place in the site."""
    name = page.file.src_uri
    if name.startswith("source/"):
        return markdown
    folder = OUTSIDE.get(name, DOCS / name).parent
    markdown = LINK.sub(
        lambda link: os.path.relpath(_page_of((folder / link[0]).resolve()), Path(name).parent), markdown
    )
    return _with_linked_names(markdown) if name == "api.md" else markdown


def _with_linked_names(markdown):
    """A name without a docstring stays as it is."""
    lines = []
    section = ""
    for line in markdown.splitlines():
        if line.startswith("## "):
            section = line
        is_member = section in ("## `Accelerator`", "## Process control") and line.startswith("|")
        owner = "paceline.Accelerator." if is_member else "paceline."
        owner = next((prepared for row, prepared in PREPARED.items() if line.startswith(row)), owner)
        link = rf'<autoref identifier="{owner}\1" optional>\g<0></autoref>'
        lines.append(line if line.startswith("#") else NAME.sub(link, line))
    return "\n".join(lines)
