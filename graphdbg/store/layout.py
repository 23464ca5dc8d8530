"""The names of a dump's files, and the reading and writing of them."""

import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from graphdbg.formats.careful import open_inside, reading
from graphdbg.model.errors import DumpError

FORMAT_VERSION = 3
DEFAULT_FOLDER = "graphdbg-dumps"
"""In the working folder. It holds a root for each job that a guard found a fault in."""
MARKER = "graphdbg.json"
GRAPHS = "graphs"
SOURCES = "sources"
HISTORY = "history"
VALUES = "values"
SHARED_FOLDERS = (GRAPHS, SOURCES, VALUES, HISTORY)
INDEX = "index.json"
UNFINISHED = ".unfinished-"
ABANDONED_SECONDS = 3600
MAX_JSON_BYTES = 1 << 30

RUN_FOLDER = re.compile(r"run_([1-9]\d{0,17})_(0|[1-9]\d{0,17})(_fault)?")
_DIGEST = re.compile(r"[0-9a-f]{32}")
_CHECKSUM = "__checksum__"
_SEAL = re.compile(rb',"%s":"(.{16})"}' % _CHECKSUM.encode(), re.DOTALL)


class RunFolder(NamedTuple):
    """Named as tfdbg's are, so that scripts which glob for `run_*` keep working."""

    microseconds: int
    number: int
    fault: bool

    @property
    def name(self) -> str:
        return f"run_{self.microseconds}_{self.number}{'_fault' if self.fault else ''}"


def run_folders(root: Path) -> list[RunFolder]:
    """The finished runs, oldest first."""
    try:
        names = os.listdir(root)
    except FileNotFoundError:
        return []
    matches = filter(None, map(RUN_FOLDER.fullmatch, names))
    return sorted(RunFolder(int(match[1]), int(match[2]), bool(match[3])) for match in matches)


def is_root(folder: Path) -> bool:
    shared = (folder / GRAPHS, folder / SOURCES)
    return os.path.lexists(folder / MARKER) or all(map(os.path.isdir, shared))


def rank_name(rank: int) -> str:
    return f"rank-{rank:d}"


def process_name(pid: int) -> str:
    return f"process-{pid:d}"


def shard_name(shard: int) -> str:
    return f"tensors-{shard:d}.safetensors"


def content_name(folder: str, digest: str) -> str:
    """A file's path in the root."""
    if not _DIGEST.fullmatch(digest):
        raise ValueError(f"{digest[:40]!r} is not a digest")
    return f"{folder}/{digest}.{'safetensors' if folder == VALUES else 'json'}"


def history_name(session: str) -> str:
    return content_name(HISTORY, digest_of(session.encode("utf-8", "replace")))


def is_content_name(name: str) -> bool:
    folder, _, file = name.partition("/")
    return bool(_DIGEST.match(file)) and name == content_name(folder, file[:32])


def read_json(root: Path, path: Path) -> Any:
    """Tests its checksum, which for a graph or a source is its name."""
    with reading(path), open_inside(root, path) as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise DumpError(f"{path} is over the limit of 1 GiB for a JSON file.")
        data = file.read()
        if path.parent in (root / GRAPHS, root / SOURCES) and digest_of(data) != path.stem:
            raise ValueError("its content does not match its name")
        seal = _SEAL.search(data, len(data) - 64)
        if seal and seal[1] != xxh3_64_hexdigest(data[: seal.start()]).encode():
            raise ValueError("it does not match its checksum")
        content = json.loads(data)
        if isinstance(content, dict):
            content.pop(_CHECKSUM, None)
        return content


def sealed(data: bytes) -> bytes:
    """A JSON object that is not empty, with the checksum of all before it as its last member."""
    checksum = xxh3_64_hexdigest(data[:-1])
    return data[:-1] + f',"{_CHECKSUM}":"{checksum}"}}'.encode()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def encode_json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":"), check_circular=False).encode()


def with_text_for_nan(content: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as text. NumPy's numbers become Python's."""
    if isinstance(content, tuple | list):
        return list(map(with_text_for_nan, content))
    if isinstance(content, Mapping):
        return {key: with_text_for_nan(item) for key, item in content.items()}
    content = content.item() if isinstance(content, np.generic) else content
    return str(content) if isinstance(content, float) and not math.isfinite(content) else content


def create_private(path: Path) -> BinaryIO:
    """A new file that only the user can read."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def unfinished_beside(path: Path) -> Path:
    return path.with_name(UNFINISHED + uuid.uuid4().hex)


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    unfinished = unfinished_beside(path)
    try:
        with create_private(unfinished) as file:
            file.writelines(parts)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def check_version(root: Path) -> None:
    with reading(root / MARKER):
        if (version := read_json(root, root / MARKER)["format"]) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{root} has dump format {version}, and this graphdbg reads up to "
                f"{FORMAT_VERSION}. Upgrade graphdbg to open it."
            )


class NewerFormatError(DumpError):
    """The dump was written by a later release."""
