"""Which files a tfdbg dump holds, and what their names say."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from graphdbg.formats import careful

VALUE = "DebugIdentity"
NAN_COUNT = "DebugNanCount"
NUMERIC_SUMMARY = "DebugNumericSummary"

_PREFIX = "_tfdbg_"
_DEVICE = "_tfdbg_device_"
_GRAPH = "_tfdbg_graph_"
_RUN_FOLDER = re.compile(r"run_(\d{1,18})_(\d{1,18})")
# A second file of the same microsecond gets -1, a third -2.
_TENSOR_FILE = re.compile(r"(.*)_(\d{1,9})_([^_]+)_((\d{1,18})(?:-(\d{1,9}))?)")


class TensorFile(NamedTuple):
    """One execution of one debug op. Sorts by time."""

    timestamp: int
    repeat: int
    node: str
    slot: int
    debug_op: str
    device: str
    extended_timestamp: str
    path: Path


@dataclass
class RunFiles:
    devices: list[str] = field(default_factory=list)
    tensors: list[TensorFile] = field(default_factory=list)
    graphs: list[tuple[str, Path]] = field(default_factory=list)
    """With their devices; the oldest of each device first."""
    metadata: list[Path] = field(default_factory=list)
    fetches: list[Path] = field(default_factory=list)
    feed_keys: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def is_run(folder: Path) -> bool:
    try:
        return any(name.startswith(_PREFIX) for name in os.listdir(folder))
    except OSError:
        return False


def is_root(folder: Path) -> bool:
    return any(is_run(path) for _, path in run_folders(folder))


def run_stamp(folder: Path) -> tuple[int, int] | None:
    """When a session's run began, in microseconds, and its count from 0."""
    match = _RUN_FOLDER.fullmatch(folder.name)
    return (int(match[1]), int(match[2])) if match else None


def run_folders(root: Path) -> list[tuple[int, Path]]:
    """Oldest first, each with its count from 0."""
    stamped = [(stamp, path) for path in root.glob("run_*") if (stamp := run_stamp(path))]
    return [(count, path) for (_, count), path in sorted(stamped) if not path.is_symlink()]


def device_named(folder_name: str) -> str:
    parts = folder_name.removeprefix(_DEVICE).split(",")
    for index, part in enumerate(parts):
        key, _, rest = part.partition("_")
        if key == "device":  # a device's type can hold underscores, as XLA_CPU does
            rest = ":".join(rest.rsplit("_", 1))
        parts[index] = f"{key}:{rest}" if rest else part
    return "/".join(parts)


def tensor_file(folder: Path, relative: Path) -> TensorFile:
    """Raises ValueError for a name that is no tensor's."""
    match = _TENSOR_FILE.fullmatch(relative.name)
    if not match:
        raise ValueError(f"{folder / relative} is not named NODE_SLOT_DEBUGOP_TIME")
    node = "/".join([*relative.parts[1:-1], match[1]])
    return TensorFile(
        int(match[5]), int(match[6] or 0), node, int(match[2]), match[3],
        device_named(relative.parts[0]), match[4], folder / relative,
    )  # fmt: skip


def scan(folder: Path) -> RunFiles:
    """Opens no file."""
    found = RunFiles()
    with careful.reading(folder):
        names = sorted(os.listdir(folder))
    for name in names:
        if name.startswith(_DEVICE):
            _scan_device(folder, folder / name, found)
        elif name.startswith("_tfdbg_core_metadata_"):
            found.metadata.append(folder / name)
        elif name.startswith("_tfdbg_fetches_info_"):
            found.fetches.append(folder / name)
        elif name.startswith("_tfdbg_feed_keys_info_"):
            found.feed_keys.append(folder / name)
    found.tensors.sort()
    found.graphs.sort(key=lambda each: (each[0], each[1].name.rpartition("_")[2]))
    return found


def _scan_device(folder: Path, top: Path, found: RunFiles) -> None:
    device = device_named(top.name)
    found.devices.append(device)
    pending = [top]
    while pending:
        current = pending.pop()
        if current.is_symlink():
            found.problems.append(f"{current} is a link, so it is not read.")
            continue
        try:
            entries = list(os.scandir(current))
        except OSError as error:
            found.problems.append(f"Cannot read {current}: {error.strerror}.")
            continue
        for entry in entries:
            path = current / entry.name
            if os.path.isdir(entry):
                pending.append(path)
            elif entry.name.startswith(_GRAPH):
                found.graphs.append((device, path))
            else:
                try:
                    found.tensors.append(tensor_file(folder, path.relative_to(folder)))
                except ValueError as error:
                    found.problems.append(f"{error}, so it is not read.")
