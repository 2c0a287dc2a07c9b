"""`Storage` in a bucket. A location is `SCHEME://BUCKET/FOLDER`, without a slash at its end."""

import re

from paceline.core.errors import ConfigurationError
from paceline.storage.base import Draft, JobClaim, Status, Storage, Stored
from paceline.storage.buckets import drafts
from paceline.storage.buckets.claim import BucketClaim
from paceline.storage.buckets.client import Client
from paceline.storage.buckets.drafts import OPEN, SAVE_FOLDER, BucketDraft, PlainDraft
from paceline.storage.buckets.stored import BucketStored
from paceline.storage.manifest import MANIFEST


class BucketStorage(Storage):
    """Each checkpoint is a manifest and the save folder that it names. `drafts` has the commit protocol."""

    def __init__(self) -> None:
        self._client = Client()

    def check(self, location: str) -> None:
        try:
            Client(patience=3).list(location)
        except OSError as error:
            raise ConfigurationError(
                f"{error}. Check the bucket's name, and the credentials, the region and the endpoint in the "
                "environment, such as AWS_ENDPOINT_URL."
            ) from None

    def claim(self, location: str, is_project: bool) -> JobClaim:
        return BucketClaim(location)

    def join(self, location: str, *names: str) -> str:
        return "/".join([location, *(name for name in names if name != ".")])

    def absolute(self, location: str) -> str:
        return location

    def above(self, location: str, levels: int) -> str:
        parts = location.split("/")
        return "/".join(parts[: max(len(parts) - levels, 3)])

    def exists(self, location: str) -> bool:
        return any(self._client.list(location))

    def folders(self, location: str) -> list[str]:
        return sorted(self._client.list(location).folders)

    def has_file(self, location: str, pattern: str) -> bool:
        listing = self._client.list(location)
        names = list(listing.modified)
        for folder in filter(SAVE_FOLDER.fullmatch, listing.folders if MANIFEST not in names else ()):
            inside = self._client.list(f"{location}/{folder}").modified
            names += [] if OPEN in inside else inside
        return any(re.fullmatch(pattern, name) for name in names)

    def modified(self, location: str) -> int:
        return int(max(self._client.list(location).modified.values(), default=0) * 1e9)

    def status(self, checkpoint: str, manifest_name: str = MANIFEST) -> Status:
        listing = self._client.list(checkpoint)
        if manifest_name in listing.modified:
            return Status.COMMITTED
        has_begun = manifest_name == MANIFEST and any(map(SAVE_FOLDER.fullmatch, listing.folders))
        return Status.UNCOMMITTED if has_begun else Status.UNTOUCHED

    def open(self, checkpoint: str, manifest_name: str = MANIFEST) -> Stored:
        return BucketStored(self._client, checkpoint, manifest_name)

    def begin(self, checkpoint: str, token: str, manifest_name: str = MANIFEST) -> Draft:
        if manifest_name == MANIFEST:
            return BucketDraft(self._client, checkpoint, token)
        return PlainDraft(self._client, checkpoint, manifest_name)

    def clear_leftovers(self, checkpoint: str) -> None:
        drafts.clear_leftovers(self._client, checkpoint)

    def remove(self, checkpoint: str, manifest_name: str = MANIFEST) -> None:
        manifest, _ = drafts.manifest_at(self._client, f"{checkpoint}/{manifest_name}")
        if manifest is not None and SAVE_FOLDER.fullmatch(manifest.info.get("folder", "")):
            self._client.put(f"{checkpoint}/{manifest.info['folder']}/{OPEN}", 0, list)
        drafts.delete_listed(self._client, checkpoint, manifest)
        self._client.delete(checkpoint, [manifest_name])
        if manifest_name == MANIFEST:
            self.clear_leftovers(checkpoint)
