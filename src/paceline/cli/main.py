"""The `paceline` command's entry point."""

import argparse
import sys
from collections.abc import Sequence

from paceline._version import __version__
from paceline.cli import demo, inspect, launch, merge, verify
from paceline.core.errors import PacelineError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="paceline", description="Run a PyTorch training loop, and resume it exactly.")
    parser.add_argument("--version", action="version", version=f"paceline {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in {
        "launch": launch,
        "demo": demo,
        "verify": verify,
        "inspect": inspect,
        "merge-weights": merge,
    }.items():
        summary = (command.__doc__ or "").splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, name=name)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (PacelineError, OSError) as error:
        print(f"paceline {options.name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
