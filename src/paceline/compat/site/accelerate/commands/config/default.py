"""Writing a config file without questions."""

from paceline.cli.config import write_basic_config
from paceline.compat.refusals import stand_ins

globals().update(stand_ins("default_command_parser default_config_command description="))
