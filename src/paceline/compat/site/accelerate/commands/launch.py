"""`accelerate launch`."""

import sys

from paceline.cli.launch import launch_command, launch_command_parser
from paceline.cli.main import main as paceline


def main() -> None:
    sys.exit(paceline(["launch", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
