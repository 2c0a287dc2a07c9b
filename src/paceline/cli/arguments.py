"""What the subcommands' parsers share."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from paceline.core.errors import ConfigurationError


class Parser(argparse.ArgumentParser):
    """It answers an unknown option with the nearest known one, or with what `explain` says of it."""

    explain: Callable[[str], str | None] | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, rest = super().parse_known_args(args, namespace)
        for flag in (it.partition("=")[0] for it in rest if it.startswith("--")):
            known = [name for action in self._actions for name in action.option_strings]
            explanation = self.explain and self.explain(flag)
            self.error(explanation or f"{flag} is not an option.{nearest(flag, known)}")
        return options, rest


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the valid spelling, with a space before it, or nothing."""
    import difflib

    return "".join(f" Did you mean {it}?" for it in difflib.get_close_matches(word, list(valid), 1, cutoff))


def add(parser: Any, name: str, *aliases: str, **options: Any) -> None:
    """Add an option that may be spelled with underscores or with hyphens."""
    parser.add_argument(*aliases, *dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), dest=name, **options)


def at_least(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.strip().removesuffix(".0")
        if not digits.isdecimal() or not minimum <= int(digits) <= (maximum or int(digits)):
            valid = f"from {minimum} to {maximum}" if maximum else f"of at least {minimum}"
            raise argparse.ArgumentTypeError(f"{text!r} is not valid. Use an integer {valid}.")
        return int(digits)

    return parse


class _Script(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        script, *rest = values[values[:1] == ["--"] :] or [None]
        namespace.training_script, namespace.training_script_args = script, rest


def add_script(parser: argparse.ArgumentParser) -> None:
    # One remainder, because argparse would drop a "--" that follows a separate positional.
    parser.add_argument(
        "training_script",
        action=_Script,
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help="the script and its arguments",
    )


def script_command(options: argparse.Namespace, is_file: bool = True) -> list[str]:
    if not options.training_script:
        raise ConfigurationError("Name the script to run, after the options.")
    if is_file and not Path(options.training_script).exists():
        raise ConfigurationError(f"The script {options.training_script} does not exist.")
    return [str(it) for it in (options.training_script, *options.training_script_args)]
