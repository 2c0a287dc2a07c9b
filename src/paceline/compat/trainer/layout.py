"""How an update's micro-batches lie on the ranks. A checkpoint records it, so that a resized run keeps its updates."""

from dataclasses import dataclass

from paceline.core.errors import ConfigurationError


@dataclass(frozen=True, slots=True)
class Layout:
    """The fields are the keys in a checkpoint."""

    batch_size: int
    """`per_device_train_batch_size`."""
    steps: int
    """`gradient_accumulation_steps`, as the script has it."""
    micro_batches: int
    """Of all ranks together, in a full update."""
    ranks: int | None
    """Those that the run began on, for which an epoch's end is filled up. None under a global batch size."""

    @property
    def global_batch(self) -> int:
        """The samples in a full update."""
        return self.batch_size * self.micro_batches

    def is_stock(self, ranks: int) -> bool:
        """Whether `Trainer` by itself lays updates out in this way on so many ranks."""
        return self.ranks == ranks


def choose(batch_size: int, steps: int, ranks: int, global_batch: int | None, saved: Layout | None) -> Layout:
    """The layout of a run with these arguments. With the arguments of the run that saved, it is that one's."""
    if global_batch is not None:
        if global_batch % batch_size:
            raise ConfigurationError(
                f"The global batch size {global_batch} is not a multiple of per_device_train_batch_size, {batch_size}. "
                "Change one of the two."
            )
        return Layout(batch_size, steps, global_batch // batch_size, None)
    if saved is not None and (saved.batch_size, saved.steps) == (batch_size, steps):
        return saved
    return Layout(batch_size, steps, steps * ranks, ranks)


def explained(layout: Layout, ranks: int) -> str:
    """What a run that is not laid out in `Trainer`'s way does."""
    each, extra = divmod(layout.micro_batches, ranks)
    share = f"{each} or {each + 1}" if extra else f"{each}"
    origin = "" if layout.ranks is None else f", as on the {layout.ranks} that the run began on"
    return (
        f"On {ranks} {'process' if ranks == 1 else 'processes'} each update has {layout.global_batch} samples{origin}: "
        f"{layout.micro_batches} micro-batches of {layout.batch_size}, of which a process takes {share}."
    )
