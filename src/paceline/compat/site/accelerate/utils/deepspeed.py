"""DeepSpeed's names, which Paceline refuses."""

from paceline.compat.refusals import Refused, refused

get_active_deepspeed_plugin = refused("get_active_deepspeed_plugin")


class DeepSpeedEngineWrapper(Refused): ...


class DeepSpeedOptimizerWrapper(Refused): ...


class DeepSpeedSchedulerWrapper(Refused): ...


class DummyOptim(Refused): ...


class DummyScheduler(Refused): ...


class HfDeepSpeedConfig(Refused): ...
