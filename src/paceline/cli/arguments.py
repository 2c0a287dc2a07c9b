"""What the subcommands' parsers share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.core.errors import ConfigurationError


def add(parser: argparse.ArgumentParser, name: str, *aliases: str, **options: Any) -> None:
    """Add an option that may be spelled with underscores or with hyphens."""
    parser.add_argument(*aliases, *dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), dest=name, **options)


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid. Use an integer of at least {minimum}.")
        return int(text)

    return parse


def add_script(parser: argparse.ArgumentParser) -> None:
    # One remainder, because argparse would drop a "--" that follows a separate positional.
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="the script and its arguments"
    )


def script_command(options: argparse.Namespace, is_file: bool = True) -> list[str]:
    command: list[str] = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise ConfigurationError("Name the script to run, after the options.")
    if is_file and not Path(command[0]).exists():
        raise ConfigurationError(f"The script {command[0]} does not exist.")
    return command
