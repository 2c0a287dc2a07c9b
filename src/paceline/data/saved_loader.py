"""One loader's saved state, and how much of it a load is to restore."""

from dataclasses import dataclass, replace

from paceline.core import pickling
from paceline.core.errors import ResumeWarning, warn
from paceline.data import validate
from paceline.data.claim import Loader
from paceline.data.cursor import Cursor
from paceline.data.spec import LoaderSpec
from paceline.data.state import LoaderState


@pickling.pickled("state", "seek", "restart", "same_on_all_ranks")
@dataclass(frozen=True, slots=True)
class SavedLoader:
    """`check` changes nothing. After it, `restore` raises only if `check` said that it might."""

    state: LoaderState
    seek: bool = True
    """Go to the very position. Otherwise, to the start of its epoch."""
    restart: bool = False
    """Begin the epoch again, even if the state does not fit."""
    same_on_all_ranks: bool = False
    """The saving job's ranks all had this state in their datasets."""

    def check(self, cursor: Cursor, loader: Loader) -> bool:
        """Raise `ResumeError` if the state has to fit and does not. Returns whether `restore` may still raise."""
        if self.restart:
            return False
        options = cursor.options
        if self._was_training_loader(cursor):
            options = replace(options, is_training_loader=True)
        spec = cursor.describe(loader, options)
        if self._must_fit:
            validate.check(self.state, spec, self.same_on_all_ranks)
        position = self.state.position
        replays = position.is_inside_epoch and spec.source.seek_may_refuse()
        return replays or (position.started and spec.user.length_may_change)

    def restore_role(self, cursor: Cursor, loader: Loader) -> None:
        """Make it the training loader if it was. That changes another's layout, so it comes before any `restore`."""
        if self._must_fit:
            self._take_role(cursor, loader)

    def restore(self, cursor: Cursor, loader: Loader) -> None:
        """Move the cursor, the sampler and the dataset."""
        self._take_role(cursor, loader)
        spec = cursor.describe(loader)
        mismatch = validate.find_mismatch(self.state, spec, self.same_on_all_ranks)
        if self.restart:
            cursor.go_to_epoch_start(spec, self.state, with_origin=mismatch is None)
        elif mismatch is None:
            self._go(cursor, spec)
        elif self._must_fit:
            raise mismatch.refusal()
        else:
            warn(f"A loader gets only its epoch and seed from the checkpoint. {mismatch.cause}", ResumeWarning)
            position = self.state.position
            position = replace(position, epoch=position.epoch + 1) if position.finished else position
            cursor.go_to_epoch_start(spec, replace(self.state, position=position), with_origin=False)

    @property
    def _must_fit(self) -> bool:
        return not self.restart and (self.seek or self.state.position.is_inside_epoch)

    def _was_training_loader(self, cursor: Cursor) -> bool:
        return self.state.signature.window is not None and bool(cursor.options.global_batch_size)

    def _take_role(self, cursor: Cursor, loader: Loader) -> None:
        if self._was_training_loader(cursor) and not cursor.options.is_training_loader:
            cursor.make_training_loader(loader)

    def _go(self, cursor: Cursor, spec: LoaderSpec) -> None:
        position = self.state.position
        if self.seek or not position.started:
            cursor.go_to(spec, self.state)
        elif position.finished:
            cursor.go_past(spec, self.state)
        else:
            cursor.go_to_on_request(spec, self.state)
