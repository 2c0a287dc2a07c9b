"""Estimate the memory that a model needs, without downloading or loading its weights."""

import argparse
import json

from paceline.cli import arguments

_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `paceline estimate-memory`."""
    parser.add_argument("model_name", metavar="MODEL", help="a model's folder or weights file, or its name on the hub")
    arguments.add(
        parser,
        "library_name",
        choices=["timm", "transformers"],
        help="transformers builds the model from its configuration; with timm the files' headers are read",
    )
    arguments.add(
        parser,
        "dtypes",
        nargs="+",
        choices=list(_BITS),
        default=["float32", "float16", "int8", "int4"],
        help="the rows",
    )
    arguments.add(
        parser, "trust_remote_code", action="store_true", help="run the Python code that comes with the model"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def run(options: argparse.Namespace) -> int:
    """Print the estimate, and return the exit code."""
    from paceline.bigmodel.estimate import count

    counts = count(options.model_name, options.library_name, options.trust_remote_code)
    sizes = {dtype: _sizes(dtype, counts.largest_layer, counts.total) for dtype in options.dtypes}
    if options.json:
        report = {"model": options.model_name, "elements": counts.total, "largest_layer": counts.layer_name}
        print(json.dumps(report | {"source": counts.source, "dtypes": sizes}, indent=2))
        return 0
    print(f"{options.model_name}: {counts.total:,} elements, counted from {counts.source}")
    _print_row("dtype", ["Largest layer", "Total size", "Training with Adam"])
    for dtype, row in sizes.items():
        _print_row(dtype, [_readable(size) for size in row.values()])
    print(f"The largest layer is {counts.layer_name}. Activations are not counted.")
    return 0


def _sizes(dtype: str, largest_layer: int, total: int) -> dict[str, int | None]:
    """Bytes, from numbers of elements."""
    bits = _BITS[dtype]
    return {
        "largest_layer": largest_layer * bits // 8,
        "total": total * bits // 8,
        # The weights, their gradients and Adam's two moments.
        "training_with_adam": 4 * total * bits // 8 if "float" in dtype else None,
    }


def _print_row(title: str, cells: list[str]) -> None:
    print(f"{title:<9}" + "".join(f"{cell:>20}" for cell in cells))


def _readable(size: int | None) -> str:
    if size is None:
        return "n/a"
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.2f} {' KMGT'[power]}iB" if power else f"{size} B"
