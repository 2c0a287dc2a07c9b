"""DeepSpeed's names, which Paceline refuses."""

from paceline.compat.refusals import Refused, refused, stand_ins

get_active_deepspeed_plugin = refused("get_active_deepspeed_plugin")


class DeepSpeedEngineWrapper(Refused): ...


class DeepSpeedOptimizerWrapper(Refused): ...


class DeepSpeedSchedulerWrapper(Refused): ...


class DummyOptim(Refused): ...


class DummyScheduler(Refused): ...


class HfDeepSpeedConfig(Refused): ...


globals().update(stand_ins("map_pytorch_optim_to_deepspeed"))
