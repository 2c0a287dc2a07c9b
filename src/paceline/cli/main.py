"""The `paceline` command's entry point."""

import sys
from collections.abc import Sequence

from paceline._version import __version__
from paceline.cli import compat, config, demo, env, estimate, inspect, launch, merge, report, verify
from paceline.cli.arguments import Parser
from paceline.core.errors import PacelineError

_COMMANDS = {
    "launch": launch,
    "config": config,
    "env": env,
    "demo": demo,
    "verify": verify,
    "inspect": inspect,
    "report": report,
    "merge-weights": merge,
    "estimate-memory": estimate,
    "compat": compat,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `paceline` command. Paceline's errors are printed, and not raised.

    Args:
        arguments: What follows the program's name. By default, this process's own arguments.

    Returns:
        The subcommand's exit code, or 2 after an error, or 130 after Ctrl-C.

    Raises:
        SystemExit: The arguments cannot be parsed, or they ask for the help or the version.
    """
    parser = Parser(prog="paceline", description="Run a PyTorch training loop, and resume it exactly.")
    parser.add_argument("--version", action="version", version=f"paceline {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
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
