"""Tell a run's story: its speed, where its time went, what its stops cost, and what to change."""

import argparse
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

from paceline.core import files, system
from paceline.core.errors import PacelineError
from paceline.storage.choose import checked_location, storage_for

_SILENT_SECONDS = 120
"""After so long without an update, and ten times as long as one takes, a job on another machine counts as dead."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("directory", metavar="DIR", help="a project_dir or Trainer's output_dir, or a bucket's URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")


def run(options: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    print(report(checked_location("DIR", options.directory or "."), options.json, options.html))
    return 0


def report(location: str, as_json: bool = False, html: Path | None = None, name: str | None = None) -> str:
    """What the command prints. It calls the run `name`, or else by its location."""
    from paceline.history import advice, log, page, story, text

    if html is not None and html.is_dir():
        raise PacelineError(f"--html {html} is a folder. Give the name of a file, such as {html / 'report.html'}.")
    name = name or (Path.cwd().name if location == "." else location)
    logs = log.read(location)
    if not logs:
        state = "has no history" if storage_for(location).exists(location) else "does not exist"
        raise PacelineError(
            f"{location} {state}. Give the project_dir of a loop that has called checkpoint(), or the output_dir or "
            "--checkpoint_url of a Trainer that has run under Paceline."
        )
    told = story.tell(logs, _is_running(logs[-1].start, story.last_totals(logs[-1])), time.time())
    advised = advice.advise(told)
    if html is not None:
        content = page.render(name, told, advised)
        html.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(html) as draft:
            draft.write_text(content, "utf-8")
    if as_json:
        whole = {"run": location, "running": told.is_running, **dataclasses.asdict(told), "advice": advised}
        return json.dumps(whole, indent=2)
    return text.render(name, told, advised)


def _is_running(start: dict[str, Any], totals: Any) -> bool:
    process = start.get("process") or [None]
    if process[0] == system.process_space():
        return not system.is_known_dead(*process)
    per_update = totals.elapsed / max(totals.update - start["update"], 1)
    return bool(time.time() - totals.time < max(_SILENT_SECONDS, 10 * per_update))
