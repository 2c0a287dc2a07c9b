"""Choosing the storage for a location. Nothing else names one."""

import os
import re

from paceline.core.errors import ConfigurationError, UnsupportedError
from paceline.storage.base import Storage
from paceline.storage.local import LocalStorage

# The second form is what `Path` makes of the usual URLs.
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|(s3a?|gc?s|az|abfss?|hdfs|hf|https?):/", re.IGNORECASE)
_LOCAL = LocalStorage()


def storage_for(location: str) -> Storage:
    """The storage of a location that `checked_location` gave."""
    return _LOCAL


def checked_location(name: str, value: object) -> str:
    """The location that a user gave as the argument `name`."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigurationError(f"{name}={value!r} is not valid. Use the path of a directory.")
    refuse_url(name, value)
    return _LOCAL.join(os.path.expanduser(value))


def refuse_url(name: str, value: object) -> None:
    """A URL would become a local folder named after its scheme, and be lost with the machine."""
    if isinstance(value, str | os.PathLike) and (found := _URL.match(os.fsdecode(value))):
        scheme = found[0].partition(":")[0]
        raise UnsupportedError(
            f"{name} is a URL with the scheme {scheme!r}, and Paceline saves to directories only. Use the path of a "
            "directory that outlives this machine."
        )
