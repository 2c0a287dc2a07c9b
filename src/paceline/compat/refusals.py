"""Names of Accelerate's other back ends. They can be imported, and raise when they are used."""

from collections.abc import Callable
from typing import Any, NoReturn

from paceline.core.errors import UnsupportedError


def refused(name: str) -> Callable[..., NoReturn]:
    """Make a stand-in for a function that Paceline does not implement.

    Args:
        name: What the error calls the missing feature.

    Returns:
        A function that takes any arguments, and raises `UnsupportedError`.

    Raises:
        UnsupportedError: From the stand-in, when it is called.
    """

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"Paceline does not implement {name}. Leave it out, or run without `paceline compat`.")

    return refuse


class Refused:
    """A class of Accelerate's that Paceline does not implement. Creating an instance raises `UnsupportedError`.

    It can still be subclassed, and used in `isinstance`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # `cls` may be a client's subclass, whose name would not say what is missing.
        accelerates_class = next(base for base in cls.__mro__ if Refused in base.__bases__)
        refused(accelerates_class.__name__)()
