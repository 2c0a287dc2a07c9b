"""Run a script on several processes."""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

from paceline.cli import arguments, settings
from paceline.cli.arguments import Parser, add
from paceline.config import environment
from paceline.core.errors import PREEMPTED, ConfigurationError

_SHORT = {"tee": ["-t"], "quiet": ["-q"]}


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS]"
    parser.explain = settings.refusal
    source = parser.add_mutually_exclusive_group()
    add(source, "config_file", metavar="FILE", help="gives the options that are left out (default: Accelerate's file)")
    add(source, "no_config", action="store_true", help="read no config file")
    add(parser, "module", "-m", action="store_true", help="SCRIPT is a module, as with python -m")
    add(parser, "no_python", action="store_true", help="SCRIPT is a program")
    for title, members in settings.GROUPS.items():
        group = parser.add_argument_group(title)
        for it in members:
            kind = {"type": it.parse, "metavar": it.metavar} if it.parse else {"action": "store_true", "default": None}
            add(group, it.name, *_SHORT.get(it.name, ()), help=it.help or argparse.SUPPRESS, **kind)
    arguments.add_script(parser)


def run(options: argparse.Namespace) -> int:
    from paceline.cli import config_file, launch_job

    flags = {name: value for name in settings.SETTINGS if (value := getattr(options, name)) is not None}

    def note(sentence: str) -> None:
        if not flags.get("quiet"):
            _say("", sentence)

    command, config = _command(options), None
    if options.config_file is not None:
        config = config_file.load_config_from_file(options.config_file)
    elif not options.no_config and environment.default_config_file().exists():
        config = config_file.load_config_from_file()
        note(f"using {config.path}.")
    job = launch_job.job(launch_job.merge(flags, config, note), command)

    from paceline.launch import agent

    verdict, received = agent.run(job, _say)
    if verdict is None:
        return 128 + (received or 0)
    if verdict.code not in (0, PREEMPTED):
        _say(*verdict.summary())
    return verdict.code


def launch_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    """The parser of `paceline launch`, for programs that launch scripts. Given `subparsers`, it joins those."""
    parser = Parser("paceline launch", description=__doc__, allow_abbrev=False)
    add_arguments(parser)
    if subparsers is None:
        return parser
    joined: argparse.ArgumentParser = subparsers.add_parser(
        "launch", description=__doc__, parents=[parser], add_help=False, allow_abbrev=False
    )
    joined.set_defaults(func=launch_command)
    return joined


def launch_command(args: argparse.Namespace) -> None:
    """Run what `launch_command_parser()` has parsed. A job that fails raises `SystemExit` with its exit code."""
    if code := run(args):
        raise SystemExit(code)


def _command(options: argparse.Namespace) -> list[str]:
    if options.module and options.no_python:
        raise ConfigurationError("Use --module or --no_python, not both.")
    command = arguments.script_command(options, is_file=not (options.module or options.no_python))
    if not options.no_python:
        return [environment.text("PYTHON_EXEC") or sys.executable, "-u", "-m" if options.module else "--", *command]
    if shutil.which(command[0]) is None:
        here = " Make it executable, and name it with its folder, as in ./NAME." * Path(command[0]).is_file()
        raise ConfigurationError(f"{command[0]} is not a program that can be run.{here}")
    return command


def _say(traceback: str, sentence: str) -> None:
    # The line before may be a progress bar's, which has no end.
    print(f"\n{traceback}" * bool(traceback) + f"paceline launch: {sentence}", file=sys.stderr, flush=True)
