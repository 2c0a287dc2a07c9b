"""What a `Trainer`'s job does around its saves: it keeps other jobs out, uploads, and rotates."""

from dataclasses import dataclass
from pathlib import Path

from paceline.checkpoint.custody import Custody
from paceline.compat.trainer import folders
from paceline.compat.trainer.mirror import Mirror
from paceline.storage.writer import Custodian


@dataclass
class TrainersCustodian(Custodian):
    """Of one save."""

    custody: Custody
    folder: Path
    limit: int | None
    mirror: Mirror | None
    """None on all ranks but the main one."""
    best: str | None = None
    removes_failure_saves: bool = False

    def after_commit(self) -> None:
        if self.mirror is not None:
            self.custody.hold(self.mirror.location).confirm()
            self.mirror.upload(self.folder)
        self.custody.unless_leaving(self._rotate)

    def _rotate(self) -> None:
        folders.rotate(self.folder, self.limit, self.best)
        if self.removes_failure_saves:
            folders.remove_failure_saves(self.mirror.location if self.mirror else str(self.folder.parent))
        if self.mirror is not None:
            self.mirror.rotate(self.folder.name, self.limit, self.best and Path(self.best).name)
