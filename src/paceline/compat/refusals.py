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


class _RefusedValue:
    """In place of a constant or a module. Any use but `repr` raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, which Paceline does not implement>"

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        refused(self._name)()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        refused(self._name)()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __str__ = __add__ = __radd__ = __index__ = _refuse


def stand_ins(names: str) -> dict[str, Any]:
    """Make stand-ins for a module's `globals()`.

    Args:
        names: Separated by spaces. `CamelCase` is a class, `UPPER_CASE` or `name=` a value, and the rest are functions.

    Returns:
        The stand-ins, by their names.
    """
    found: dict[str, Any] = {}
    for entry in names.split():
        name = entry.removesuffix("=")
        if name != entry or name.isupper():
            found[name] = _RefusedValue(name)
        elif name[0].isupper():
            found[name] = type(name, (Refused,), {"__doc__": "Paceline does not implement this."})
        else:
            found[name] = refused(name)
    return found
