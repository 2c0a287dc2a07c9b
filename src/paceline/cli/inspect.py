"""Show what a checkpoint holds, and check every file."""

import argparse
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from paceline.core.errors import CheckpointError, DamagedCheckpointError
from paceline.storage import catalog
from paceline.storage.local import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="a checkpoint, or a project directory for its newest"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    directory = options.directory.expanduser()
    found = [directory] if catalog.is_checkpoint(directory) else catalog.newest_first(directory)
    if not found:
        raise CheckpointError(f"{directory} {'holds no checkpoint' if directory.exists() else 'does not exist'}.")
    if catalog.is_from_accelerate(found[0]):
        raise CheckpointError(
            f"{found[0]} was written by Accelerate, and has no manifest to show. load_state opens it."
        )
    report = describe(found[0]) | {"older": [str(path) for path in found[1:]]}
    print(json.dumps(report, indent=2) if options.json else "\n".join(_lines(report)))
    return 0 if report["whole"] else 1


def describe(directory: Path) -> dict[str, Any]:
    store = Store(directory)
    try:
        manifest = store.manifest()
    except DamagedCheckpointError as error:
        return {"path": str(directory), "whole": False, "faults": [str(error)]}
    info, faults = manifest.info, store.faults(manifest)
    return {
        "path": str(directory),
        "whole": not faults,
        "faults": [f"{name} {fault}." for name, fault in faults.items()],
        "format_version": manifest.version,
        "created": datetime.fromtimestamp(info["created"] / 1e9).astimezone().isoformat(" ", "seconds"),
        **{
            name: info[name]
            for name in ("paceline", "updates", "micro_step", "epoch", "processes", "loaders", "needs_pickle")
        },
        "main_process_only": None in info["parts"]["process"],
        "size": sum(entry.size for entry in manifest.files.values()),
        "files": {name: entry.size for name, entry in manifest.files.items()},
    }


def _lines(report: dict[str, Any]) -> list[str]:
    rows = [("checkpoint", report["path"]), ("integrity", "whole" if report["whole"] else "DAMAGED")]
    rows += [("", fault) for fault in report["faults"]]
    if "files" in report:
        window = f", and {report['micro_step']} of the next one's micro-batches" if report["micro_step"] else ""
        rows += [
            ("saved", f"{report['created']} by Paceline {report['paceline']}, format {report['format_version']}"),
            ("step", f"update {report['updates']:,}{window}"),
            ("epoch", f"{report['epoch']} (as epochs() counts)"),
            ("processes", f"{report['processes']}" + ", saved by the main one alone" * report["main_process_only"]),
        ]
        for loader in report["loaders"]:
            length = "" if loader["length"] is None else f" of {loader['length']:,}"
            place = f"epoch {loader['epoch']}, after {loader['samples']:,}{length} samples in {loader['steps']:,} steps"
            rows.append((f"loader {loader['loader']}", place))
        rows += [("loading", "needs weights_only=False")] * report["needs_pickle"]
        rows.append(("size", f"{report['size']:,} bytes"))
        rows += [("", f"{size:>15,}  {name}") for name, size in report["files"].items()]
    rows += [("older", path) for path in report["older"]]
    return [f"{label:<12}{text}" for label, text in rows]
