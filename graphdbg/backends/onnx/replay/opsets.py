"""Lets a model of opset 11 to 13 pass sequences through its bodies.

onnx's own converter is not used: it changes the meaning of some ops, and adds nodes that the user
never wrote. Here only the instrumented copy changes, and only ops whose new form is exact.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from graphdbg.backends.onnx.graph.outline import subgraphs

_SEQUENCE_OPSET = 14  # the first in which If, Loop and Identity all pass sequences on
_OLDEST_RAISED = 11
_DOMAINS = ("", "ai.onnx")
_NOW_INPUTS = {"Squeeze": "axes", "Unsqueeze": "axes", "ReduceSum": "axes", "Split": "split"}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def opset_of(model: Any) -> int:
    return next((int(each.version) for each in model.opset_import if each.domain in _DOMAINS), 0)


def nodes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from nodes_in(body)


def can_pass_sequences(model: Any) -> bool:
    """As it is, or after `raise_opset`."""
    if not _OLDEST_RAISED <= opset_of(model) < _SEQUENCE_OPSET:
        return opset_of(model) >= _SEQUENCE_OPSET
    norms = (node for node in nodes_in(model.graph) if node.op_type == "BatchNormalization")
    return all(len(node.output) == 1 for node in norms)  # its training form has no equal


def raise_opset(model: Any) -> None:
    if opset_of(model) < 13:
        _raise(model.graph, (f"graphdbg.raised.{k}" for k in itertools.count()))
    for each in model.opset_import:
        if each.domain in _DOMAINS:
            each.version = max(each.version, _SEQUENCE_OPSET)


def _raise(graph: Any, names: Iterator[str]) -> None:
    nodes = [new for node in graph.node for new in _raised(node, names)]
    del graph.node[:]
    graph.node.extend(nodes)


def _raised(old: Any, names: Iterator[str]) -> list[Any]:
    node = copy.deepcopy(old)
    for body in subgraphs(node):
        _raise(body, names)
    op_type = node.op_type if node.domain in _DOMAINS else ""
    if op_type == "Dropout":
        _take(node, "ratio")  # in this form it drops nothing
    elif op_type in _NOW_INPUTS and (items := _take(node, _NOW_INPUTS[op_type])):
        node.input.append(next(names))
        tensor = numpy_helper.from_array(np.array(items, np.int64))
        return [helper.make_node("Constant", [], node.input[-1:], value=tensor), node]
    elif op_type in _SOFTMAXES:  # these used to work on all the axes from `axis` on
        node.input[0], node.output[0], shape = itertools.islice(names, 3)
        return [
            helper.make_node("Flatten", old.input, node.input, axis=_take(node, "axis", 1)),
            node,
            helper.make_node("Shape", old.input, [shape]),
            helper.make_node("Reshape", [node.output[0], shape], old.output, allowzero=1),
        ]
    return [node]


def _take(node: Any, name: str, default: Any = None) -> Any:
    for attribute in node.attribute:
        if attribute.name == name:
            value = helper.get_attribute_value(attribute)
            node.attribute.remove(attribute)
            return value
    return default
