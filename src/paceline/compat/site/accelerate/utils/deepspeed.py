"""DeepSpeed's configs, which Paceline translates. There is no engine."""

from paceline.compat.refusals import Refused, refused
from paceline.compat.state import get_active_deepspeed_plugin
from paceline.config.deepspeed.plugin import DummyOptim, DummyScheduler, HfDeepSpeedConfig
from paceline.training.deepspeed.stepping import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper


class DeepSpeedEngineWrapper(Refused): ...


map_pytorch_optim_to_deepspeed = refused("map_pytorch_optim_to_deepspeed")
