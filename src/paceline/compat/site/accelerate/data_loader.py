"""Prepared loaders, and the samplers that divide data among ranks."""

from logging import getLogger

from paceline import skip_first_batches
from paceline.compat.loaders import (
    DataLoaderAdapter,
    DataLoaderDispatcher,
    DataLoaderShard,
    SkipDataLoader,
    get_sampler,
    prepare_data_loader,
)
from paceline.compat.refusals import stand_ins
from paceline.compat.samplers import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler, SkipBatchSampler
from paceline.data.loader import PreparedLoader

DataLoaderStateMixin = PreparedLoader

logger = getLogger(__name__)
globals().update(stand_ins("MpDeviceLoaderWrapper"))
