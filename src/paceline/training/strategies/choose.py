"""Choosing the strategy. Nothing else names one."""

from torch.nn import Module

from paceline.distributed.topology import Topology
from paceline.loop.state import Loop
from paceline.training.prepared import Prepared
from paceline.training.strategies import fsdp
from paceline.training.strategies.base import ModelSettings, SingleProcessStrategy, Strategy
from paceline.training.strategies.ddp import DDPStrategy
from paceline.training.strategies.fsdp_reproducible import ReproducibleFSDPStrategy
from paceline.training.strategies.reproducible import ReproducibleStrategy


def for_whole_models(loop: Loop, topology: Topology, settings: ModelSettings, prepared: Prepared) -> Strategy:
    """The strategy that an accelerator starts with."""
    if settings.reproducible:
        return ReproducibleStrategy(loop, topology, settings, prepared)
    if topology.loss.size > 1:
        return DDPStrategy(loop, topology, settings, prepared)
    return SingleProcessStrategy(loop, topology, settings, prepared)


def with_model(
    current: Strategy,
    model: Module,
    evaluation_mode: bool,
    *,
    loop: Loop,
    topology: Topology,
    settings: ModelSettings,
    prepared: Prepared,
) -> Strategy:
    """The strategy once this model is prepared too. Sharding begins with the first model that is or will be sharded."""
    if current.has_shards or not fsdp.is_to_be_sharded(model, topology, evaluation_mode):
        return current
    if isinstance(current, ReproducibleStrategy):
        return ReproducibleFSDPStrategy(loop, topology, settings, prepared, current)
    return fsdp.FSDPStrategy(loop, topology, settings, prepared, for_whole_models=current)
