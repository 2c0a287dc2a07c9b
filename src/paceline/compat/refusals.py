"""Names of Accelerate's other back ends. They can be imported, and raise when they are used."""

from collections.abc import Callable
from typing import Any, NoReturn

from paceline.core.errors import UnsupportedError


def refused(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"Paceline does not implement {name}. Leave it out, or run without `paceline compat`.")

    return refuse


class Refused:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        refused(next(it for it in cls.__mro__ if Refused in it.__bases__).__name__)()
