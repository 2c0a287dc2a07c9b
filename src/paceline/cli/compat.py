"""Run a command in which `import accelerate` gives Paceline."""

import argparse
import os
import signal

from paceline import compat
from paceline.cli import arguments
from paceline.core.errors import ConfigurationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `paceline compat`."""
    parser.add_argument("--path", action="store_true", help="print the folder to put first on PYTHONPATH")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND [ARGS]", help="it runs through no shell"
    )


def run(options: argparse.Namespace) -> int:
    """Print the folder, or replace this process with the command."""
    command = arguments.without_separator(options.command)
    if options.path == bool(command):
        raise ConfigurationError("Give a command, as in `paceline compat -- python train.py`, or else --path.")
    if options.path:
        print(compat.path())
        return 0
    compat.activate()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        remedy = f" For a script, use `paceline compat -- python {command[0]}`." if command[0].endswith(".py") else ""
        raise ConfigurationError(f"{command[0]} cannot be run: {error.strerror}.{remedy}") from error
