"""Choosing the storage for a location. Nothing else names one."""

import importlib.util
import os
import re

from paceline.core.errors import ConfigurationError, UnsupportedError
from paceline.core.files import is_url
from paceline.storage.base import Storage
from paceline.storage.buckets.storage import BucketStorage
from paceline.storage.local import LocalStorage

_SCHEMES = ("s3", "gs", "az")
_LOCAL = LocalStorage()
_BUCKETS = BucketStorage()


def storage_for(location: str) -> Storage:
    """The storage of a location that `checked_location` gave."""
    return _BUCKETS if location.partition("://")[0] in _SCHEMES and "://" in location else _LOCAL


def checked_location(name: str, value: object) -> str:
    """The location that a user gave as the argument `name`."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigurationError(f"{name}={value!r} is not valid. Use the path of a directory, or a bucket's URL.")
    if is_url(value):
        return _checked_url(name, os.fsdecode(value).strip())
    return _LOCAL.join(os.path.expanduser(value))


def _checked_url(name: str, url: str) -> str:
    """No message repeats the URL, which may hold a password."""
    scheme, _, rest = url.partition(":")
    if scheme.lower() not in _SCHEMES:
        raise UnsupportedError(
            f"{name} is a URL with the scheme {scheme!r}. Use s3://, gs://, az://, or the path of a directory that "
            "outlives this machine."
        )
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if not parts or not re.fullmatch(r"[\w.$-]+", parts[0]) or ".." in parts or re.search(r"[?\x00-\x1f\x7f]", rest):
        raise ConfigurationError(
            f"{name} is not of the form {scheme}://BUCKET/FOLDER. Credentials and endpoints belong in the environment, "
            "as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    if importlib.util.find_spec("obstore") is None:
        raise ConfigurationError(f"{name} is a bucket's URL, which needs obstore. Run: pip install 'paceline[cloud]'")
    return f"{scheme.lower()}://{'/'.join(parts)}"


def refuse_url(name: str, value: object) -> None:
    """For what must be local. A URL would become a folder named after its scheme, and be lost with the machine."""
    if is_url(value):
        raise UnsupportedError(f"{name} is a URL, and must be a path. Only checkpoints and models go to buckets.")
