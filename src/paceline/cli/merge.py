"""Export a checkpoint's weights, sharded or not, as safetensors."""

import argparse

from paceline.cli.arguments import add, at_least
from paceline.storage.choose import checked_location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("checkpoint_directory", help="a checkpoint, or a project directory for its newest")
    parser.add_argument("output_path", help="the directory to write to")
    add(parser, "model", type=at_least(0), default=0, metavar="N", help="which prepared model (default: 0, the first)")
    add(parser, "max_shard_size", default="10GB", metavar="SIZE", help="of each file (default: 10GB)")
    add(parser, "unsafe_serialization", action="store_true", help="write torch's .bin files")


def run(options: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    from paceline.storage import export, merge

    source = checked_location("checkpoint_directory", options.checkpoint_directory)
    target = checked_location("output_path", options.output_path)
    limit = export.size_in_bytes(options.max_shard_size)
    read = merge.merge(source, target, limit, not options.unsafe_serialization, options.model)
    print(f"Wrote the weights of {read} to {target}.")
    return 0
