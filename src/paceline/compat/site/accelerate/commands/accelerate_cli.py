"""The `accelerate` command."""

import sys

from paceline.cli.main import main as paceline


def main() -> None:
    sys.exit(paceline())


if __name__ == "__main__":
    main()
