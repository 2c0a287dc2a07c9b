"""Megatron-LM's names, which Paceline refuses."""

from paceline.compat.refusals import Refused, refused, stand_ins

avg_losses_across_data_parallel_group = refused("avg_losses_across_data_parallel_group")


class AbstractTrainStep(Refused): ...


class BertTrainStep(Refused): ...


class GPTTrainStep(Refused): ...


class MegatronLMDummyDataLoader(Refused): ...


class MegatronLMDummyScheduler(Refused): ...


class T5TrainStep(Refused): ...


globals().update(
    stand_ins(
        "MegatronEngine MegatronLMOptimizerWrapper MegatronLMSchedulerWrapper finish_mpu_init "
        "gather_across_data_parallel_groups initialize model_provider_func prepare_data_loader "
        "prepare_model_optimizer_scheduler prepare_optimizer prepare_scheduler"
    )
)
