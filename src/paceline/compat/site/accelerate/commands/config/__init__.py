"""The launcher's config file."""

from accelerate.commands.config.config_args import default_config_file, load_config_from_file
from accelerate.commands.config.default import default_command_parser, write_basic_config
from paceline.compat.refusals import stand_ins

globals().update(stand_ins("config_command_parser get_config_parser main update_command_parser"))
