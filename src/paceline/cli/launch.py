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
    """Add the options of `paceline launch`."""
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS]"
    parser.explain = settings.refusal
    source = parser.add_mutually_exclusive_group()
    add(source, "config_file", metavar="FILE", help="gives the options that are left out (default: Accelerate's file)")
    add(source, "no_config", action="store_true", help="read no config file")
    add(parser, "module", "-m", action="store_true", help="SCRIPT is a module, as with python -m")
    add(parser, "no_python", action="store_true", help="SCRIPT is a program")
    for title, members in settings.GROUPS.items():
        group = parser.add_argument_group(title)
        for setting in members:
            _add_setting(group, setting)
    arguments.add_script(parser)


def run(options: argparse.Namespace) -> int:
    """Run this machine's part of the job, and return the job's exit code."""
    from paceline.cli import config_file, launch_job, precedence

    flags = {name: value for name in settings.SETTINGS if (value := getattr(options, name)) is not None}

    def note(sentence: str) -> None:
        if not flags.get("quiet"):
            _say("", sentence)

    command = _command(options)
    config = None
    if options.config_file is not None:
        config = config_file.load_config_from_file(options.config_file)
    elif not options.no_config and environment.default_config_file().exists():
        config = config_file.load_config_from_file()
        note(f"using {config.path}.")
    job = launch_job.job(precedence.merge(flags, config, note), command)

    from paceline.launch import agent

    verdict, ending_signal = agent.run(job, _say)
    if verdict is None:
        return 128 + (ending_signal or 0)
    if verdict.code not in (0, PREEMPTED):
        _say(*verdict.summary(job.starts_ranks))
    return verdict.code


def launch_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    """Build the parser of `paceline launch`, for a program that launches scripts.

    Args:
        subparsers: The result of another parser's `add_subparsers()`. If given, `launch` becomes one of those
            commands, with `launch_command` as its `func`.

    Returns:
        A parser whose result `launch_command` takes.
    """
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
    """Run a job as `paceline launch` does, and wait for its end. Call this once on each machine, and from no rank.

    Args:
        args: What the parser from `launch_command_parser` has returned.

    Raises:
        SystemExit: The job has failed, or a signal has ended it. This holds its exit code.
        ConfigurationError: The options or the config file are not valid, or the script does not exist.
        PacelineError: The machines did not meet.
    """
    if code := run(args):
        raise SystemExit(code)


def _add_setting(group: Any, setting: settings.Setting) -> None:
    """An option that is left out parses as `None`, so that the config file can give it."""
    if setting.parse is None:
        value: dict[str, Any] = {"action": "store_true", "default": None}
    else:
        value = {"type": setting.parse, "metavar": setting.metavar}
    add(group, setting.name, *_SHORT.get(setting.name, ()), help=setting.help or argparse.SUPPRESS, **value)


def _command(options: argparse.Namespace) -> list[str]:
    if options.module and options.no_python:
        raise ConfigurationError("Use --module or --no_python, not both.")
    command = arguments.script_command(options, is_file=not (options.module or options.no_python))
    if not options.no_python:
        return [environment.text("PYTHON_EXEC") or sys.executable, "-u", "-m" if options.module else "--", *command]
    if shutil.which(command[0]) is None:
        remedy = " Make it executable, and name it with its folder, as in ./NAME." if Path(command[0]).is_file() else ""
        raise ConfigurationError(f"{command[0]} is not a program that can be run.{remedy}")
    return command


def _say(traceback: str, sentence: str) -> None:
    # The line before may be a progress bar's, which has no end.
    before = f"\n{traceback}" if traceback else ""
    print(f"{before}paceline launch: {sentence}", file=sys.stderr, flush=True)
