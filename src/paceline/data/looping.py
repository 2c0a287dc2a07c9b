"""Loops over a prepared loader that count for the script, so that a resume does not start their count again."""

from collections.abc import Iterator
from typing import Any

from paceline.core.errors import ConfigurationError, DataError
from paceline.data.loader import PreparedLoader, cursor_of


def checked(caller: str, loader: Any) -> PreparedLoader:
    """The loader, if it is a prepared one."""
    if not isinstance(loader, PreparedLoader):
        raise ConfigurationError(
            f"{caller} needs a loader that prepare() returned, but got a {type(loader).__name__}. To add a progress "
            f"bar, put it around {caller}."
        )
    return loader


def numbered(loader: PreparedLoader) -> Iterator[tuple[int, Any]]:
    """`Accelerator.enumerate`."""
    batches = iter(loader)
    batches.iteration.is_counted = True
    for batch in batches:
        yield batches.index, batch


def up_to(loader: PreparedLoader, limit: int) -> Iterator[Any]:
    """`Accelerator.steps`. At the limit the loader stays where it is, so that a later call goes on in that epoch."""
    cursor = cursor_of(loader)
    loop = cursor.loop
    if loop.progress >= limit:
        loop.course.pass_over(cursor.ordinal, has_just_ended=loop.progress == limit)
    empty_epochs = 0
    while loop.progress < limit:
        before = loop.progress
        batches = iter(loader)
        batches.iteration.is_counted = True
        for batch in batches:
            yield batch
            loop.note_batch_done()
            if loop.progress >= limit:
                batches.pause()
                return
        is_idle = loop.progress == before and not (batches.iteration.began_inside_epoch or batches.iteration.is_empty)
        empty_epochs = empty_epochs + 1 if is_idle and not loop.micro_step else 0
        if empty_epochs > 1:
            raise DataError(
                f"steps() has gone through whole epochs without an update, so it would never reach {limit}. The loader "
                "must have batches, and the loop must step an optimizer that went through prepare()."
            )
