"""Prepared loaders, and the samplers that divide data among ranks."""

from paceline import skip_first_batches
from paceline.compat.loaders import (
    DataLoaderDispatcher,
    DataLoaderShard,
    SkipDataLoader,
    get_sampler,
    prepare_data_loader,
)
from paceline.compat.samplers import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler, SkipBatchSampler
from paceline.data.loader import PreparedLoader

DataLoaderStateMixin = PreparedLoader
