"""One save.

1. The ranks tell each other that they have come. For a sharded model they wait until all have.
2. Each component adds its entries to a snapshot, which refers to the run's own tensors.
3. For a save in the background, those are copied to host memory. From then on, training cannot change the checkpoint.
4. `storage.writer` writes and commits the snapshot, and then older checkpoints are rotated out.
"""

import logging
import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from paceline._version import __version__
from paceline.checkpoint.components.base import Capture, Component
from paceline.checkpoint.custody import Custody, SaveCustodian, Series
from paceline.checkpoint.frozen import FrozenWeights
from paceline.checkpoint.run_state import RunState
from paceline.config import environment
from paceline.core import call_site, dtensor, nested
from paceline.core.errors import CheckpointWarning, warn
from paceline.storage import codec, sharded_tensors
from paceline.storage.background import HostBuffers
from paceline.storage.choose import storage_for
from paceline.storage.coordination import SaveCoordinator
from paceline.storage.writer import CheckpointWriter, Snapshot

_log = logging.getLogger("paceline")


@dataclass(frozen=True)
class SaveOptions:
    """Where and how to save."""

    location: str
    on_each_node: bool
    series: Series | None = None
    safe_serialization: bool = True
    frozen_in: tuple[str, int] | None = None
    """With `save_frozen_once`: the project, and how many levels above the location that is."""


def begin(
    run: RunState, options: SaveOptions, buffers: HostBuffers | None, custody: Custody, frozen: FrozenWeights
) -> Callable[[], None]:
    """Take a snapshot, into `buffers` if there are any. The result writes it, and may run in another thread."""
    started = time.monotonic()
    engine = run.engine
    progress = engine.loop.progress
    # The script may change its working directory while the save is in flight.
    location = storage_for(options.location).absolute(options.location)
    custodian = SaveCustodian(custody, location, options.series, is_main=engine.topology.world.rank == 0)
    writer = _writer(run, options, custodian)
    try:
        writer.arrive(needs_every_rank=engine.strategy.has_shards)
        series = options.series.name if options.series else None
        components = run.components().to_capture
        snapshot = snapshot_of(run, components, writer, series, options.safe_serialization, bool(options.frozen_in))
        if options.frozen_in and writer.may_write:
            custodian.prepare = frozen.hold_back(snapshot, *options.frozen_in)
        if buffers is not None:
            buffers.copy(snapshot.parts())
            if writer.may_write and series == "checkpoint":  # The script is about to be told of this folder.
                with suppress(OSError):  # The write fails too, and tells every rank.
                    writer.draft.reserve()
    except BaseException as error:
        writer.abandon(error)
        raise

    def write() -> None:
        if writer.write(snapshot) and engine.topology.world.rank == 0:
            info = snapshot.info
            seconds = time.monotonic() - started
            engine.loop.observer.on_saved(progress, seconds, "checkpoint")
            _log.info(
                "Saved %s at update %d, epoch %d, in %.2f s.", options.location, info["updates"], info["epoch"], seconds
            )

    return write


def _writer(run: RunState, options: SaveOptions, custodian: SaveCustodian) -> CheckpointWriter:
    loop = run.engine.loop
    world = run.engine.topology.world
    series = options.series
    location = custodian.location
    coordinator = None
    if world.size > 1:
        site = call_site.find()
        subject = f"{loop.updates}.{loop.micro_step} {_name_among_ranks(options)}"
        coordinator = SaveCoordinator(world, subject, caller=f"{id(run)} {site.file} {site.line}")
    wait = environment.number(environment.SAVE_WAIT, 120 if run.engine.strategy.has_shards else 10)
    return CheckpointWriter(
        location,
        storage_for(location).begin(location, coordinator.token if coordinator else uuid.uuid4().hex),
        coordinator,
        may_write=world.is_writer(options.on_each_node),
        wait=wait,
        # The ranks have voted for a `checkpoint()`, so all are sure to come.
        deadline=None if series and series.name == "checkpoint" else time.monotonic() + wait,
        custodian=custodian,
    )


def _name_among_ranks(options: SaveOptions) -> str:
    if options.series:
        return options.series.name  # Only the ranks that write can list the numbers.
    # Each machine may have a directory of its own.
    return os.path.basename(options.location) if options.on_each_node else options.location


def snapshot_of(
    run: RunState,
    components: Sequence[Component],
    writer: CheckpointWriter,
    series: str | None,
    safe: bool = True,
    sets_frozen_apart: bool = False,
) -> Snapshot:
    """What these components hold now. It refers to the run's own tensors."""
    engine = run.engine
    if engine.loop.scaling:
        engine.loop.scaling.settle()
    engine.strategy.settle_weights()
    capture = Capture(
        writes=writer.may_write,
        stores_shared_state=writer.may_write or engine.strategy.has_shards,
        safe_serialization=safe,
        hooks_folder=writer.draft.local_folder,
        of_main_rank=writer.of_main_rank,
        sets_frozen_apart=sets_frozen_apart,
    )
    for component in components:
        component.capture(capture)
    return finished(run, capture, series)


def finished(run: RunState, capture: Capture, series: str | None) -> Snapshot:
    """The snapshot, once all components have added to it."""
    engine = run.engine
    snapshot = capture.snapshot
    snapshot.shared["state"] = codec.encode(capture.state, "The state")
    snapshot.own["process"] = codec.encode(capture.process, "A process's state")
    if any(part.sharded for part in snapshot.parts().values()):
        snapshot.own[sharded_tensors.PART] = sharded_tensors.collect(snapshot.parts())
    if not capture.writes:
        snapshot.weights.clear()
        snapshot.shared.clear()
    run.created = max(time.time_ns(), run.created + 1)
    snapshot.info.update(
        id=uuid.uuid4().hex,
        created=run.created,
        paceline=__version__,
        series=series,
        processes=engine.topology.world.size,
        grid=engine.topology.grid,
        needs_pickle=_needs_pickle(snapshot),
    )
    return snapshot


def likely_tensors(run: RunState, writes: bool) -> list[torch.Tensor]:
    """Those that this rank's next save will copy, as far as that shows without running the script's code."""
    prepared = run.engine.prepared
    states = [list(getattr(optimizer.optimizer, "state", {}).values()) for optimizer in prepared.optimizers]
    tensors = [*prepared.all_parameters(), *nested.tensors(states)]
    if run.engine.strategy.saves_shards:
        return [dtensor.local(tensor) for tensor in tensors if writes or dtensor.is_sharded(tensor)]
    return [tensor for tensor in tensors if writes and tensor.layout == torch.strided and not tensor.is_meta]


def _needs_pickle(snapshot: Snapshot) -> bool:
    pickled = [what for part in snapshot.parts().values() for what in part.pickled]
    if pickled:
        warn(
            f"{'. '.join(pickled[:3])}. Only pickle can store that, so this checkpoint will load only with "
            "weights_only=False. To avoid it, keep to tensors, arrays, numbers, text and the built-in containers.",
            CheckpointWarning,
        )
    return bool(pickled)
