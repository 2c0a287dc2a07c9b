"""The launcher's config file."""

from paceline.cli.config_file import load_config_from_file
from paceline.compat.refusals import stand_ins
from paceline.config import environment

default_config_file = default_json_config_file = default_yaml_config_file = str(environment.default_config_file())
cache_dir = str(environment.default_config_file().parent)
hf_cache_home = str(environment.default_config_file().parent.parent)

globals().update(stand_ins("BaseConfig ClusterConfig SageMakerConfig"))
