"""The setting classes: their pickles and copies, and the names of FSDP's strategies."""

import copy
import dataclasses
import logging
import pickle
from datetime import timedelta
from pathlib import Path

import pytest
from torch.distributed.fsdp import ShardingStrategy

from paceline import FullyShardedDataParallelPlugin, ParallelismConfig
from paceline.cli import parsers
from paceline.cli.config_file import Config
from paceline.config import options
from paceline.config.environment import Placement
from paceline.config.parallelism import TorchTensorParallelConfig
from paceline.logging import get_logger

SETTINGS = [
    options.AutocastKwargs(cache_enabled=False),
    options.DataLoaderConfiguration(split_batches=True, data_seed=7),
    options.DistributedDataParallelKwargs(comm_hook="power_sgd", comm_state_option={"start_powerSGD_iter": 2}),
    options.GradientAccumulationPlugin(3),
    options.GradScalerKwargs(init_scale=8.0),
    options.InitProcessGroupKwargs(timeout=timedelta(seconds=5)),
    options.ProjectConfiguration("run", total_limit=2),
    options.TorchDynamoPlugin("eager"),
    FullyShardedDataParallelPlugin(sharding_strategy="hybrid_shard", mixed_precision_policy="bf16"),
    ParallelismConfig(tp_size=2, tp_handler=TorchTensorParallelConfig()),
    TorchTensorParallelConfig(enable_async_tp=True),
]
each_setting = pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: type(setting).__name__)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


class WithPythonsState:
    """Pickles as an object of `kind` whose class had no `__getstate__`, as in release 0.1.0."""

    def __init__(self, kind, state):
        self.kind = kind
        self.state = state

    def __reduce__(self):
        return object.__new__, (self.kind,), self.state


@dataclasses.dataclass
class Extended(options.GradScalerKwargs):
    mine: int = 0


@dataclasses.dataclass(slots=True)
class Slotted(options.GradScalerKwargs):
    mine: int = 0


@each_setting
def test_pickle_lists_every_field(setting):
    assert {field.name for field in dataclasses.fields(setting)} <= set(setting.__getstate__())


@each_setting
@pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])
def test_duplicate_has_the_fields_and_what_a_user_added(setting, duplicate):
    setting = dataclasses.replace(setting)
    setting.note = ["mine"]
    assert vars(duplicate(setting)) == vars(setting)


@each_setting
def test_state_of_the_release_loads(setting):
    attributes = vars(setting) | {"note": "mine"}
    assert vars(pickled(WithPythonsState(type(setting), attributes))) == attributes


@pytest.mark.parametrize("kind", [Extended, Slotted])
def test_subclass_keeps_its_own_fields(kind):
    setting = kind(init_scale=2.0, mine=5)
    assert pickled(setting) == setting
    assert pickled(WithPythonsState(kind, object.__getstate__(setting))) == setting


@pytest.mark.parametrize(("kind", "values"), [(Placement, [1, 4, 0]), (Config, [Path("c.yaml"), {"debug": True}])])
def test_frozen_values_load_from_the_release_and_from_today(kind, values):
    assert pickled(WithPythonsState(kind, values)) == pickled(kind(*values)) == kind(*values)


def test_logger_remembers_its_warnings_through_a_pickle(caplog):
    logger = get_logger(__name__)
    logger.warning_once("once")
    for loaded in (pickled(logger), pickled(WithPythonsState(type(logger), vars(logger)))):
        assert loaded.logger is logging.getLogger(__name__)
        loaded.warning_once("once")
    assert caplog.messages == ["once"]


@pytest.mark.parametrize("strategy", ShardingStrategy)
def test_strategy_goes_by_torchs_name_and_number_in_a_flag_and_in_the_plugin(strategy):
    for text in (str(strategy.value), strategy.name.lstrip("_").lower()):
        for given in (text, parsers.sharding(text)):
            assert FullyShardedDataParallelPlugin(sharding_strategy=given).sharding_strategy is strategy
