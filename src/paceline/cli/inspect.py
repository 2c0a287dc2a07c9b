"""Show what a checkpoint holds, and check every file."""

import argparse
import json
from datetime import datetime
from typing import Any

from paceline.core.errors import CheckpointError, DamagedCheckpointError
from paceline.storage import catalog, rotation
from paceline.storage.choose import checked_location
from paceline.storage.opened import OpenCheckpoint

_FROM_MANIFEST = ("paceline", "updates", "micro_step", "epoch", "processes", "loaders", "needs_pickle")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("directory", metavar="DIR", help="a checkpoint, or a project directory for its newest")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    newest, *older = catalog.at_or_under(checked_location("DIR", options.directory or "."))
    if catalog.is_from_accelerate(newest):
        raise CheckpointError(f"{newest} was written by Accelerate, and has no manifest to show. load_state opens it.")
    report = _describe(newest) | {"older": older}
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 0 if report["whole"] else 1


def _describe(checkpoint: str) -> dict[str, Any]:
    try:
        opened = OpenCheckpoint(checkpoint)
    except DamagedCheckpointError as error:
        return {"path": checkpoint, "whole": False, "faults": [str(error)]}
    manifest = opened.manifest
    info = manifest.info
    faults = opened.faults(opened.files)
    return {
        "path": checkpoint,
        "whole": not faults,
        "faults": [f"{name} {fault}." for name, fault in faults.items()],
        "format_version": manifest.version,
        "created": datetime.fromtimestamp(info["created"] / 1e9).astimezone().isoformat(" ", "seconds"),
        **{name: info[name] for name in _FROM_MANIFEST},
        "metric": rotation.keeping_of(checkpoint, info).metric,
        "after_failure": "failure" in info,
        "lost": info.get("failure", {}).get("lost", ""),
        "main_process_only": None in info["parts"]["process"],
        "size": sum(entry.size for entry in manifest.files.values()),
        "files": {name: entry.size for name, entry in manifest.files.items()},
    }


def _as_text(report: dict[str, Any]) -> str:
    rows = [("checkpoint", report["path"]), ("integrity", "whole" if report["whole"] else "DAMAGED")]
    rows += [("", fault) for fault in report["faults"]]
    if "files" in report:
        rows += _contents(report)
    rows += [("older", path) for path in report["older"]]
    return "\n".join(f"{label:<12}{text}" for label, text in rows)


def _contents(report: dict[str, Any]) -> list[tuple[str, str]]:
    window = f", and {report['micro_step']} of the next one's micro-batches" if report["micro_step"] else ""
    alone = ", saved by the main one alone" if report["main_process_only"] else ""
    rows = [
        ("saved", f"{report['created']} by Paceline {report['paceline']}, format {report['format_version']}"),
        ("step", f"update {report['updates']:,}{window}"),
        ("epoch", f"{report['epoch']} (as epochs() counts)"),
        ("processes", f"{report['processes']}{alone}"),
    ]
    for loader in report["loaders"]:
        length = "" if loader["length"] is None else f" of {loader['length']:,}"
        place = f"epoch {loader['epoch']}, after {loader['samples']:,}{length} samples in {loader['steps']:,} steps"
        rows.append((f"loader {loader['loader']}", place))
    if report["metric"] is not None:
        rows.append(("metric", f"{report['metric']:g}"))
    if report["after_failure"]:
        rows.append(("failure", f"Saved by those that survived one. {report['lost']}".rstrip()))
    if report["needs_pickle"]:
        rows.append(("loading", "needs weights_only=False"))
    rows.append(("size", f"{report['size']:,} bytes"))
    return rows + [("", f"{size:>15,}  {name}") for name, size in report["files"].items()]
