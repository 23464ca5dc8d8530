"""Reads files that may be damaged, or someone else's."""

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from graphdbg.model.errors import DumpError

_Kind = TypeVar("_Kind")
_SHAPE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a damaged file makes the reader raise into a message that names it."""
    try:
        yield
    except FileNotFoundError:
        raise DumpError(f"{path} is missing. Copy the whole dump folder.") from None
    except OSError as error:
        raise DumpError(f"Cannot read {path}: {error.strerror or error}.") from None
    except RecursionError:
        raise DumpError(f"{path} is damaged: it is nested too deeply.") from None
    except (msgspec.ValidationError, *_SHAPE_ERRORS) as error:
        raise DumpError(f"{path} is damaged or cut short ({str(error)[:120]}).") from None


def open_inside(root: Path, path: Path) -> BinaryIO:
    """Opens a regular file of the dump. A link that leads out of the dump is refused."""
    real = os.path.realpath(path)
    # Most roots are real paths already, and to resolve one takes as long as to read a value.
    if not (real.startswith(f"{root}{os.sep}") or Path(real).is_relative_to(root.resolve())):
        raise DumpError(f"{path} is a link to a place outside the dump, so it is not read.")
    if not stat.S_ISREG(path.stat().st_mode):
        raise DumpError(f"{path} is not a regular file, so it is not read.")
    return path.open("rb")


def checked(kind: type[_Kind], stored: Any) -> _Kind:
    """Plain JSON as that type, such as `list[Frame]`. A number may be given as text."""
    return msgspec.convert(stored, kind, strict=False, str_keys=True)


class LazyMapping(Mapping[str, _Kind]):
    """Reads each value from the dump when it is asked for."""

    def __init__(self, readers: Mapping[str, Callable[[], _Kind]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> _Kind:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
