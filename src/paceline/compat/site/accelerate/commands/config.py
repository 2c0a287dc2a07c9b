"""The launcher's config file."""

from paceline.cli.config import write_basic_config
from paceline.cli.config_file import load_config_from_file
from paceline.config import environment

default_config_file = str(environment.default_config_file())
