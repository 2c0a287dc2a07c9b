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
        """Parse as argparse does, but exit at an unknown `--option`."""
        options, rest = super().parse_known_args(args, namespace)
        unknown = [argument.partition("=")[0] for argument in rest if argument.startswith("--")]
        if unknown:
            flag = unknown[0]
            known = [name for action in self._actions for name in action.option_strings]
            explanation = self.explain(flag) if self.explain else None
            self.error(explanation or f"{flag} is not an option.{nearest(flag, known)}")
        return options, rest


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the valid spelling, with a space before it, or nothing."""
    import difflib

    matches = difflib.get_close_matches(word, list(valid), 1, cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def add(parser: Any, name: str, *aliases: str, **options: Any) -> None:
    """Add an option that may be spelled with underscores or with hyphens."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    parser.add_argument(*aliases, *spellings, dest=name, **options)


def at_least(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    """A parser of integers within the bounds, which are included. It takes `4.0` for 4."""

    def parse(text: str) -> int:
        digits = text.strip().removesuffix(".0")
        if digits.isdecimal() and minimum <= int(digits) and (maximum is None or int(digits) <= maximum):
            return int(digits)
        valid = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise argparse.ArgumentTypeError(f"{text!r} is not valid. Use an integer {valid}.")

    return parse


def without_separator(remainder: list[str]) -> list[str]:
    """A command, without the `--` that may set it apart from Paceline's own options."""
    return remainder[1:] if remainder[:1] == ["--"] else remainder


class _SplitScript(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        command = without_separator(values)
        namespace.training_script = command[0] if command else None
        namespace.training_script_args = command[1:]


def add_script(parser: argparse.ArgumentParser) -> None:
    """Have all that follows the options parsed as `training_script` and `training_script_args`."""
    # One remainder, because argparse would drop a "--" that follows a separate positional.
    parser.add_argument(
        "training_script",
        action=_SplitScript,
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help="the script and its arguments",
    )


def script_command(options: argparse.Namespace, is_file: bool = True) -> list[str]:
    """The script and its arguments. With `is_file`, the script must be a path that exists."""
    if not options.training_script:
        raise ConfigurationError("Name the script to run, after the options.")
    if is_file and not Path(options.training_script).exists():
        raise ConfigurationError(f"The script {options.training_script} does not exist.")
    return [str(argument) for argument in (options.training_script, *options.training_script_args)]
