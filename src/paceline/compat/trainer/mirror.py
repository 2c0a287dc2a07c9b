"""Copies of a `Trainer`'s checkpoints in a bucket, from which a new machine gets them back.

`Trainer` reads and writes local folders, so those stay what they are. An upload is a part of its save.
"""

import json
import uuid
from collections.abc import Iterator
from pathlib import Path

from paceline.compat.trainer import folders
from paceline.config import environment
from paceline.core.errors import CheckpointError, DamagedCheckpointError, ResumeWarning, warn
from paceline.storage import catalog
from paceline.storage.base import writing
from paceline.storage.choose import checked_location, storage_for
from paceline.storage.opened import OpenCheckpoint


class Mirror:
    """`location` holds a `checkpoint-N` for each of the run's."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._storage = storage_for(location)
        self._uploaded: dict[str, tuple[int, int]] = {}

    @staticmethod
    def from_environment() -> "Mirror | None":
        """The one that the launcher's setting names. It raises if that cannot be reached."""
        if (given := environment.text(environment.CHECKPOINT_URL)) is None:
            return None
        location = checked_location(environment.CHECKPOINT_URL, given)
        storage_for(location).check(location)
        return Mirror(storage_for(location).absolute(location))

    def upload(self, folder: Path) -> None:
        """Copy a checkpoint, unless it is as it was at the last call."""
        stamps = folders.stamps(folder)
        if stamps == self._uploaded or not (info := catalog.info(str(folder))):
            return
        draft = self._storage.begin(self._storage.join(self.location, folder.name), uuid.uuid4().hex)
        with writing(draft):
            draft.commit(info, {name: draft.put_file(name, folder / name) for name in stamps})
        self._uploaded = stamps

    def rotate(self, newest: str, limit: int | None, best: str | None) -> None:
        """As `folders.rotate`. The arguments are names."""
        if not limit or limit < 0:
            return
        kept = {newest, *filter(None, [best])}
        locations = [self._storage.join(self.location, name) for name in self._names() if name not in kept]
        created = {location: catalog.info(location).get("created", 0) for location in locations}
        for location in sorted(locations, key=created.__getitem__, reverse=True)[max(limit - len(kept), 0) :]:
            self._storage.remove(location)

    def fetch_newest(self, run: Path) -> None:
        """Bring the newest intact checkpoint into the run's folder, with the best one that it names."""
        faults = []
        for name in self._whole_names():
            try:
                folder = fetch(self._storage.join(self.location, name), run)
            except DamagedCheckpointError as error:
                faults.append(str(error))
                continue
            if faults:
                warn(f"{' '.join(faults)} Fetching the older checkpoint {name}.", ResumeWarning)
            self.fetch_best(folder)
            return
        if faults and not folders.newest_first(run):
            raise DamagedCheckpointError(f"No checkpoint under {self.location} is whole. {' '.join(faults)}")

    def fetch_best(self, folder: Path) -> None:
        """Bring the best checkpoint that this one names beside it."""
        best = Path(json.loads((folder / folders.STATE_FILE).read_bytes()).get("best_model_checkpoint") or "").name
        if best != folder.name and best in self._whole_names():
            fetch(self._storage.join(self.location, best), folder.parent)

    def _names(self) -> list[str]:
        return folders.by_step(self._storage.folders(self.location))

    def _whole_names(self) -> Iterator[str]:
        return (name for name in self._names() if catalog.is_checkpoint(self._storage.join(self.location, name)))


def fetch(location: str, run: Path) -> Path:
    """Copy a checkpoint into the run's folder, unless that has an intact one which is the same or was saved later."""
    folder = run / Path(location).name
    if not catalog.is_checkpoint(location):
        raise CheckpointError(catalog.why_none(location))
    stored = storage_for(location).open(location)
    if catalog.info(str(folder)).get("created", 0) >= stored.manifest.info["created"]:
        local = OpenCheckpoint(str(folder))
        if not local.faults(local.files):
            return folder
    draft = folders.FolderDraft(folder, lambda: None)
    with writing(draft):
        stored.copy_to(draft.staging)
        draft.commit({key: value for key, value in stored.manifest.info.items() if key != "folder"}, {})
    return folder
