"""Telling URLs from paths, and replacing a file atomically."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.core import system

# The second form is what `Path` makes of the usual URLs.
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+://|(s3a?|gc?s|az|abfss?|hdfs|hf|https?):/)", re.IGNORECASE)


def is_url(value: object) -> bool:
    """Whether a user's value is meant as a URL, of whatever scheme."""
    return isinstance(value, str | os.PathLike) and _URL.match(os.fsdecode(value)) is not None


@contextmanager
def replacing(path: Path, *, durable: bool = False, many_writers: bool = False) -> Iterator[Path]:
    """Yield the path of a draft, for the block to write. If the block ends normally, the draft becomes `path`.

    `path` holds the old contents or the new ones at every instant, and whoever has the old file open or mapped keeps
    it. A symbolic link at `path` is replaced, not followed.

    Args:
        path: The file to replace or create. Its folder must exist.
        durable: For a file that has to outlast the machine's failure: bring the draft to the disk before the rename,
            and give it the permissions of the file that it replaces.
        many_writers: Other processes may be replacing the same file, so the draft gets a name of its own. Otherwise
            its name is always the same, and one that a killed process left is overwritten the next time.
    """
    name = uuid.uuid4().hex if many_writers else path.name
    draft = path.with_name(f".{name}.paceline-draft")
    try:
        yield draft
        if durable:
            system.sync(draft)
            if path.exists():
                with suppress(OSError):  # The file system may have no permissions.
                    shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
