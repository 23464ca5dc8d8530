"""The arguments that `wrap`, `guard`, `record` and `steps` share."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from graphdbg.store.capping import DEFAULT_MAX_BYTES

Folder = str | os.PathLike[str]


def compiled(name: str, pattern: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    try:
        return re.compile(pattern) if pattern else None
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{name} must be a regular expression; {pattern!r} is not: {error}."
        ) from None


class Options:
    def __init__(
        self,
        dump_root: Folder | None = None,
        watch: Iterable[str] | str = (),
        max_bytes: int = DEFAULT_MAX_BYTES,
        thread_name_filter: str | None = None,
    ) -> None:
        if not isinstance(max_bytes, int | float) or not max_bytes > 0:
            raise ValueError(f"max_bytes must be a number of bytes above 0, not {max_bytes!r}.")
        names = [watch] if isinstance(watch, str) else watch
        self.dump_root = None if dump_root is None else Path(dump_root).expanduser().absolute()
        self.watch = tuple(filter(None, (compiled("watch", each) for each in names)))
        self.max_bytes = int(min(max_bytes, sys.maxsize))
        self.thread_names = compiled("thread_name_filter", thread_name_filter)
