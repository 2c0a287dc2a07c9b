"""Megatron-LM's names, which Paceline refuses."""

from paceline.compat.refusals import Refused, refused

avg_losses_across_data_parallel_group = refused("avg_losses_across_data_parallel_group")


class AbstractTrainStep(Refused): ...


class BertTrainStep(Refused): ...


class GPTTrainStep(Refused): ...


class MegatronLMDummyDataLoader(Refused): ...


class MegatronLMDummyScheduler(Refused): ...


class T5TrainStep(Refused): ...
