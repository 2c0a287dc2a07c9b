"""Whether a saved position means the same in this run. Nothing here changes anything."""

from paceline.data import selection
from paceline.data.spec import LoaderSpec
from paceline.data.state import LoaderSignature, LoaderState, MismatchError, Order


def find_mismatch(state: LoaderState, spec: LoaderSpec, same_on_all_ranks: bool) -> MismatchError | None:
    """Why the rest of the saved epoch cannot be delivered with nothing lost or repeated, if it cannot.

    `same_on_all_ranks` says that the saving job's ranks all had this state in their datasets.
    """
    saved = state.signature
    compares_all = saved.long_selection is not None
    here = spec.signature(selection.long_selection(spec.loader.dataset) if compares_all else None)
    try:
        _check_data(state, spec, here)
        if spec.user.dataset.carries and not same_on_all_ranks:
            _check_dataset_state_is_own(saved, here)
        if spec.options.reproducible:
            _check_micro_batch(saved, here)
        if state.position.is_inside_epoch:
            _check_window(state, here)
            spec.distribution.validate(saved, here)
            spec.source.validate(state, here)
    except MismatchError as mismatch:
        return mismatch
    return None


def check(state: LoaderState, spec: LoaderSpec, same_on_all_ranks: bool) -> None:
    """Raise `ResumeError` if there is a mismatch."""
    if mismatch := find_mismatch(state, spec, same_on_all_ranks):
        raise mismatch.refusal()


def extent(spec: LoaderSpec) -> tuple[int | None, int]:
    """The dataset's length, and the fingerprint of its selection."""
    return spec.source.length(), selection.selection(spec.loader.dataset)


def awaits_extent(state: LoaderState, spec: LoaderSpec) -> bool:
    """Whether the saved run changed its dataset as it went, and this one is still as that was at first.

    The script will then change it again on its way, so the comparison waits for the first batch.
    """
    return state.as_prepared is not None and state.as_prepared == extent(spec)


def check_length(state: LoaderState, spec: LoaderSpec) -> None:
    """Once the dataset has its saved epoch and state: raise `ResumeError` if its length is not the saved one."""
    try:
        _check_length(state.signature, spec)
    except MismatchError as mismatch:
        raise mismatch.refusal() from None


def _check_data(state: LoaderState, spec: LoaderSpec, here: LoaderSignature) -> None:
    saved = state.signature
    if saved.order != here.order:
        cause = f"The loader was saved with {saved.order} order, but this one has {here.order} order."
        raise MismatchError.of(cause, "loader")
    is_early = awaits_extent(state, spec)
    if not (is_early or spec.user.length_may_change):
        _check_length(saved, spec)
    spec.user.sampler.fits(state.now.sampler)
    spec.user.dataset.fits(state.now.dataset)
    if not is_early:
        _check_selection(saved, here)


def _check_length(saved: LoaderSignature, spec: LoaderSpec) -> None:
    length = spec.source.length()
    is_another_part = saved.presharded and saved.processes != spec.distribution.runtime.size
    if saved.length != length and not is_another_part:
        cause = (
            f"The loader was saved with a dataset of {saved.length or 0:,} samples, but this one has {length or 0:,}."
        )
        raise MismatchError.of(cause, "dataset")


def _check_selection(saved: LoaderSignature, here: LoaderSignature) -> None:
    if not saved.has_place_of(here) and (saved.presharded or here.presharded or here.dispatched):
        return  # Another rank's data, which may differ.
    for then, now in ((saved.selection, here.selection), (saved.long_selection, here.long_selection)):
        if then is not None and now is not None and then != now:
            cause = (
                "The dataset is shuffled or split otherwise than at the save: its order had the fingerprint "
                f"{then:016x}, and has {now:016x}."
            )
            raise MismatchError.of(cause, "seed for that")


def _check_dataset_state_is_own(saved: LoaderSignature, here: LoaderSignature) -> None:
    each_read_some = saved.order != Order.STREAM and not saved.dispatched and saved.processes > 1
    if (saved.presharded or each_read_some) and not saved.has_place_of(here):
        cause = f"The dataset has a state for each process. It was {saved.saved_where(here)}"
        raise MismatchError.of(cause, "number of processes")


def _check_micro_batch(saved: LoaderSignature, here: LoaderSignature) -> None:
    if saved.window is not None and saved.batch_size != here.batch_size:
        raise MismatchError(
            f"The run was saved with batch_size={saved.batch_size}, but this loader has {here.batch_size}. With "
            "reproducible=True the micro-batch decides the bits.",
            "Use the same batch size, or leave out reproducible.",
        )


def _check_window(state: LoaderState, here: LoaderSignature) -> None:
    saved = state.signature
    is_alike = (saved.processes, saved.batch_size, saved.window) == (here.processes, here.batch_size, here.window)
    if state.position.offset and not is_alike:
        cause = (
            f"The loader was saved inside an update of {saved.window} batches of {saved.batch_size} on "
            f"{saved.processes} processes, but now has {here.window} of {here.batch_size} on {here.processes}."
        )
        raise MismatchError.of(cause, "number of processes and batch sizes")
