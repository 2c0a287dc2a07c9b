"""Taking a loader's place for a checkpoint, and going back to it."""

from collections.abc import Callable
from dataclasses import replace

from paceline.core.errors import ResumeWarning, warn
from paceline.data import spec, validate
from paceline.data.cursor import Cursor, Loader
from paceline.data.pipeline import Pipeline
from paceline.data.state import Carry, LoaderState, Position


def has_untouched_batch(progress: Cursor, loader: Loader) -> bool:
    """Whether the training loop holds a batch that it has done nothing with, as at the top of its body."""
    run, step = progress.run, progress.step
    if run is None or progress.where() is not run.position or run.previous is run.position or not step.backwards:
        return False
    # Without marks, a dataset's state from before the batch is gone.
    can_go_back = bool(run.position.marks) or not progress.bare_pipeline(loader).dataset_state.carries
    return (progress.trains or run.record.trained) and run.record.work_at_batch == step.work and can_go_back


def capture(progress: Cursor, loader: Loader, before_batch: bool = False) -> LoaderState:
    pipeline = progress.pipeline(loader)
    position, run = progress.where(), progress.run
    if run is not None and before_batch:
        position = run.previous
    if run is not None and position is run.start:
        now = Carry(position.origin.sampler, run.dataset_before)
    else:
        dataset = pipeline.dataset_state.get() if pipeline.dataset_state.carries else None
        now = Carry(pipeline.sampler_state.get(), dataset)
    following = progress.following if position is progress.upcoming else progress.upcoming.epoch
    between = position.finished or not (position.started or (run and position is run.start))
    attributes = pipeline.sampler_state.attributes(loader.dataset) if between else None
    shape = pipeline.layout.shape(loader.dataset, progress.runtime)
    return LoaderState(shape, progress.seed, position, following, now, progress.persistent, attributes)


def _was_training_loader(progress: Cursor, state: LoaderState) -> bool:
    return state.shape.window is not None and bool(progress.options.global_batch_size)


def govern_as_saved(progress: Cursor, loader: Loader, state: LoaderState) -> None:
    if _was_training_loader(progress, state) and not progress.options.governed:
        progress.govern(loader)


def plan(progress: Cursor, loader: Loader, state: LoaderState, required: bool, same_on_all_ranks: bool) -> bool:
    """Raise if a `required` state does not fit, and change nothing. Returns whether restoring it may still raise."""
    options = progress.options
    if _was_training_loader(progress, state):
        options = replace(options, governed=True)
    pipeline = Pipeline(loader, options, progress.runtime, progress.given)
    if required:
        validate.check(state, pipeline, same_on_all_ranks)
    replays = pipeline.layout.order not in (spec.SEQUENTIAL, spec.SHUFFLED, spec.STREAM)
    may_resize = pipeline.dataset_state.carries or hasattr(loader.dataset, "set_epoch")
    return state.position.started and (may_resize or (replays and not state.position.finished))


def back_up(progress: Cursor, loader: Loader) -> Callable[[], None]:
    """What takes the loader, its sampler and its dataset back to where they are now."""
    pipeline = progress.bare_pipeline(loader)
    fields = vars(progress) | {"given": dict(progress.given)}
    sampler = pipeline.sampler_state.get()
    dataset = pipeline.dataset_state.get() if pipeline.dataset_state.carries else None
    targets = [target for target in (*pipeline.samplers, loader.dataset) if hasattr(target, "set_epoch")]
    epochs = [getattr(target, "epoch", progress.where().epoch) for target in targets]

    def undo() -> None:
        vars(progress).update(fields)
        for target, epoch in zip(targets, epochs, strict=True):
            target.set_epoch(epoch)
        pipeline = progress.bare_pipeline(loader)
        pipeline.sampler_state.put(sampler)
        pipeline.dataset_state.put(dataset)

    return undo


def check(progress: Cursor, loader: Loader, state: LoaderState, seek: bool, same_on_all_ranks: bool = False) -> bool:
    """Raise if `state` cannot be restored. Returns False if only its epoch and seed can, and need to be."""
    govern_as_saved(progress, loader, state)
    mismatch = validate.find_mismatch(state, progress.bare_pipeline(loader), same_on_all_ranks)
    if mismatch is None:
        return True
    if seek or (state.position.started and not state.position.finished):
        raise mismatch.refusal()
    warn(f"A loader gets only its epoch and seed from the checkpoint. {mismatch.cause}", ResumeWarning)
    return False


def restore(progress: Cursor, loader: Loader, state: LoaderState, seek: bool) -> None:
    """Go to a state that passed `check`: to its very position or, without `seek`, to the start of its epoch."""
    pipeline = progress.bare_pipeline(loader)
    position = state.position
    if seek or not position.started:
        progress.go_to(pipeline, state)
    elif position.finished:
        progress.go_to(pipeline, state)
        epoch = max(position.epoch + 1, state.next_epoch)
        origin = progress.leave(pipeline, position, read_ahead=True)
        progress.upcoming, progress.following = Position(epoch, origin=origin), 0
        progress.tell_epoch(pipeline, epoch)
    else:
        restart(progress, loader, state, with_origin=True)
        progress.bookmark = state


def restart(progress: Cursor, loader: Loader, state: LoaderState, with_origin: bool) -> None:
    """Go to the start of the state's epoch. `with_origin` puts the sampler and the dataset back there too."""
    position = state.position
    origin = (
        (position.origin if position.started else replace(state.now, lanes=position.origin.lanes))
        if with_origin
        else Carry()
    )
    beginning = replace(
        state, position=Position(position.epoch, origin=Carry(lanes=origin.lanes)), now=origin, attributes=None
    )
    progress.go_to(progress.bare_pipeline(loader), beginning, checks_length=False)
