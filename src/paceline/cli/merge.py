"""Export a checkpoint's weights, sharded or not, as safetensors."""

import argparse
from pathlib import Path

from paceline.cli.arguments import add, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint_directory", type=Path, help="a checkpoint, or a project directory for its newest")
    parser.add_argument("output_path", type=Path, help="the directory to write to")
    add(parser, "model", type=at_least(0), default=0, metavar="N", help="which prepared model (default: 0, the first)")
    add(parser, "max_shard_size", default="10GB", metavar="SIZE", help="of each file (default: 10GB)")
    add(parser, "unsafe_serialization", action="store_true", help="write torch's .bin files")


def run(options: argparse.Namespace) -> int:
    from paceline.storage import export, merge

    source, target = options.checkpoint_directory.expanduser(), options.output_path.expanduser()
    limit = export.size_in_bytes(options.max_shard_size)
    read = merge.merge(source, target, limit, not options.unsafe_serialization, options.model)
    print(f"Wrote the weights of {read} to {target}.")
    return 0
