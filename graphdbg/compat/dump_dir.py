"""tfdbg's `DebugDumpDir`, on its dumps and on graphdbg's."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from graphdbg.compat import dump_contents
from graphdbg.compat.dump_data import (
    DERIVED,
    DebugTensorDatum,
    InconvertibleTensorProto,
    RecordDatum,
)
from graphdbg.compat.dump_graph import Partition
from graphdbg.formats.protos import split_name
from graphdbg.formats.tfdbg.files import VALUE
from graphdbg.model.errors import unknown_name
from graphdbg.model.graph import Node
from graphdbg.model.ordering import grouped
from graphdbg.model.values import Array


class WatchKeyDoesNotExistInDebugDumpDirError(ValueError):
    """The dump has nothing for that node, slot and debug op."""


class DebugDumpDir:
    """One dumped run. Given a root that holds several, the latest.

    `partition_graphs` stand in for graph files that the dump lacks. `validate` checks that each
    dumped node is in its device's graph. The data are oldest first, and `t0` is the first
    timestamp. `core_metadata` and the two `_info` are lists, unless the folder holds exactly one.
    """

    def __init__(
        self,
        dump_root: str | os.PathLike[str],
        partition_graphs: Iterable[Any] | None = None,
        validate: bool = True,
    ) -> None:
        folder = os.path.expanduser(dump_root)
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"There is no dump folder at {folder}.")
        self._contents = contents = dump_contents.load(folder, list(partition_graphs or ()))
        self.dumped_tensor_data, self.size = contents.data, len(contents.data)
        self.t0 = contents.data[0].timestamp if contents.data else None
        self.core_metadata = _one_or_all(contents.metadata)
        self.run_fetches_info = _one_or_all(contents.fetches)
        self.run_feed_keys_info = _one_or_all(contents.feed_keys)
        self.python_graph: Any = None
        self._by_key = grouped((datum.watch_key, datum) for datum in contents.data)
        self._by_node = grouped((datum.node_name, datum) for datum in contents.data)
        for datum in contents.data:
            partition = contents.partitions.get(datum.device_name)
            if validate and partition and datum.node_name not in partition.names:
                raise ValueError(
                    f"{datum.file_path} belongs to no node in the graph of {datum.device_name}. "
                    "Pass validate=False to load it all the same."
                )

    def devices(self) -> list[str]:
        return list(self._contents.devices)

    # Tensors

    def find(
        self,
        predicate: Callable[[DebugTensorDatum, Any], object],
        first_n: int = 0,
        device_name: str | None = None,
        exclude_node_names: str | re.Pattern[str] | None = None,
    ) -> list[DebugTensorDatum]:
        """The data for which `predicate(datum, tensor)` holds, oldest first; 0 gives all."""
        self._check_device(device_name)
        passing = (
            datum
            for datum in _on(device_name, self._contents.data)
            if not (exclude_node_names and re.match(exclude_node_names, datum.node_name))
            and predicate(datum, datum.get_tensor())
        )
        return list(islice(passing, first_n if first_n > 0 else None))

    def debug_watch_keys(self, node_name: str, device_name: str | None = None) -> list[str]:
        data = _on(device_name, self._by_node.get(node_name, ()))
        return list(dict.fromkeys(datum.watch_key for datum in data))

    def watch_key_to_data(
        self, debug_watch_key: str, device_name: str | None = None
    ) -> list[DebugTensorDatum]:
        self._check_device(device_name)
        data = self._by_key.get(debug_watch_key, [])
        tensor, _, debug_op = debug_watch_key.rpartition(":")
        if not data and debug_op in DERIVED:
            values = self._by_key.get(f"{tensor}:{VALUE}", ())
            derived = (each.derived(debug_op) for each in values if isinstance(each, RecordDatum))
            data = [each for each in derived if each]
        data = _on(device_name, data)
        if len({datum.device_name for datum in data}) > 1:
            raise ValueError(f"Several devices have {debug_watch_key}. Choose with device_name.")
        return data

    def _data(self, node: str, slot: int, op: str, device: str | None) -> list[DebugTensorDatum]:
        key = f"{node}:{slot}:{op}"
        try:
            if data := self.watch_key_to_data(key, device):
                return data
            problem = str(unknown_name("watch key", key, self._by_key))
        except ValueError as error:
            problem = str(error)
        raise WatchKeyDoesNotExistInDebugDumpDirError(problem)

    def get_tensors(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[Array | InconvertibleTensorProto]:
        """One for each execution, as in the next three."""
        data = self._data(node_name, output_slot, debug_op, device_name)
        return [datum.get_tensor() for datum in data]

    def get_tensor_file_paths(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[str]:
        data = self._data(node_name, output_slot, debug_op, device_name)
        return [datum.file_path for datum in data]

    def get_rel_timestamps(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[int]:
        """Microseconds since `t0`."""
        data = self._data(node_name, output_slot, debug_op, device_name)
        return [datum.timestamp - (self.t0 or 0) for datum in data]

    def get_dump_sizes_bytes(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[int | None]:
        data = self._data(node_name, output_slot, debug_op, device_name)
        return [datum.dump_size_bytes for datum in data]

    # Nodes

    def _check_device(self, device: str | None) -> None:
        if device is not None and device not in self._contents.devices:
            known = ", ".join(self._contents.devices) or "none"
            raise ValueError(f"The dump has no device {device!r}. It has {known}.")

    def _partitions(self, device: str | None = None) -> list[Partition]:
        if not self._contents.partitions:
            raise LookupError("The dump has no graph files. Pass partition_graphs.")
        self._check_device(device)
        partitions = self._contents.partitions.values()
        return [each for each in partitions if device in (None, each.device)]

    def _holders(self, node: str, device: str | None = None) -> list[Partition]:
        partitions = self._partitions(device)
        if holders := [each for each in partitions if node in each.names]:
            return holders
        problem = unknown_name("node", node, self.nodes(device))
        raise (ValueError if device is None else KeyError)(str(problem))

    def _holder(self, node: str, device: str | None) -> Partition:
        first, *others = self._holders(node, device)
        if others:
            raise ValueError(f"Several devices have a node {node!r}. Choose with device_name.")
        return first

    def _node(self, node: str, device: str | None) -> Node:
        return self._holder(node, device).wiring.nodes[node]

    def nodes(self, device_name: str | None = None) -> list[str]:
        return [name for each in self._partitions(device_name) for name in each.names]

    def node_exists(self, node_name: str, device_name: str | None = None) -> bool:
        return any(node_name in each.names for each in self._partitions(device_name))

    def node_device(self, node_name: str) -> Any:
        """A list if several devices have a node of that name."""
        return _one_or_all([each.device for each in self._holders(node_name)])

    def node_op_type(self, node_name: str, device_name: str | None = None) -> str:
        return self._node(node_name, device_name).op_type

    def node_attributes(self, node_name: str, device_name: str | None = None) -> Mapping[str, Any]:
        """`AttrValue` messages from tfdbg's dumps; plain Python values from graphdbg's."""
        return self._node(node_name, device_name).attrs

    def node_inputs(
        self, node_name: str, is_control: bool = False, device_name: str | None = None
    ) -> list[str]:
        node = self._node(node_name, device_name)
        return list(node.control_inputs if is_control else node.inputs)

    def node_recipients(
        self, node_name: str, is_control: bool = False, device_name: str | None = None
    ) -> list[str]:
        wiring = self._holder(node_name, device_name).wiring
        recipients = wiring.control_recipients if is_control else wiring.recipients
        return list(recipients.get(node_name, ()))

    def transitive_inputs(
        self,
        node_name: str,
        include_control: bool = True,
        include_reversed_ref: bool = False,
        device_name: str | None = None,
    ) -> list[str]:
        """Depth first. `include_reversed_ref` also follows each node's recipients."""
        wiring = self._holder(node_name, device_name).wiring
        trails = wiring.walk(node_name, include_control, include_reversed_ref)
        return [trail[-1] for trail in trails]

    def find_some_path(
        self,
        src_node_name: str,
        dst_node_name: str,
        include_control: bool = True,
        include_reversed_ref: bool = False,
        device_name: str | None = None,
    ) -> list[str] | None:
        """From source to destination, both included; None if there is no way."""
        wiring = self._holder(dst_node_name, device_name).wiring
        if self._holder(src_node_name, device_name).wiring is not wiring:
            raise ValueError(
                f"{src_node_name} and {dst_node_name} are on different devices, "
                "and a path is looked for within one."
            )
        if src_node_name == dst_node_name:
            return [dst_node_name]
        for trail in wiring.walk(dst_node_name, include_control, include_reversed_ref):
            if split_name(trail[-1])[0] == src_node_name:
                return trail[::-1]
        return None

    # Graphs

    def loaded_partition_graphs(self) -> bool:
        return bool(self._contents.partitions)

    def partition_graphs(self) -> list[Any]:
        """GraphDefs. Those made from graphdbg's own format have no attributes."""
        return [each.graph_def or each.plain_graph_def() for each in self._partitions()]

    def reconstructed_non_debug_partition_graphs(self) -> dict[str, Any]:
        partitions = self._contents.partitions
        return {device: each.plain_graph_def() for device, each in partitions.items()}

    def set_python_graph(self, python_graph: Any) -> None:
        self.python_graph = python_graph

    def node_traceback(self, element_name: str) -> tuple[tuple[Any, ...], ...]:
        """The stack that built a node, outermost first: (file, line, function, text)."""
        name, graph = split_name(element_name)[0], self._contents.graph
        if self.python_graph is None and graph is None:
            raise LookupError("tfdbg's dumps hold no stacks. Call set_python_graph first.")
        if graph and name in graph.nodes:
            stack = graph.nodes[name].stack
            return tuple((*frame[:3], graph.source_line(frame)) for frame in stack)
        if self.python_graph is None:
            raise KeyError(f"The run has no node {name!r}.")
        return tuple(map(tuple, self.python_graph.get_operation_by_name(name).traceback))


def _on(device: str | None, data: Iterable[DebugTensorDatum]) -> list[DebugTensorDatum]:
    return [datum for datum in data if device in (None, datum.device_name)]


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)
