"""Names for the leaves of arguments and results, from their paths."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax

from graphdbg.backends.jax import private

_KEY = re.compile(
    r"""\['([^']*)'\]|\["([^"]*)"\]|\[<flat index (\d+)>\]|\[([^\]]*)\]|\.?([^.\[]+)"""
)
_IN_A_GRAPH = re.compile(r"/states/0/(\d+)")


def name_of(path: str) -> str:
    """`params['dense']['kernel']` becomes `params/dense/kernel`."""
    keys = _KEY.findall(path.removesuffix(".value"))  # in which a variable of nnx keeps its array
    return "/".join(map("".join, keys)).replace(":", "_")


def leaf_names(paths: Sequence[str], tree: Any, default: str) -> list[str]:
    """`paths` may begin with those of values that are no part of the tree."""
    names = [name_of(each) or default for each in paths]
    if not any(map(_IN_A_GRAPH.search, names)):
        return names
    first = len(names) - tree.num_leaves
    with suppress(AttributeError, LookupError, RuntimeError):  # a Flax that is not known
        for k, variables in enumerate(_graphs_of_leaves(tree), first):
            if variables and (found := _IN_A_GRAPH.search(names[k])):
                path = variables[int(found[1])]
                names[k] = f"{names[k][: found.start()]}/{path}{names[k][found.end() :]}"
    return names


def _graphs_of_leaves(tree: Any) -> Iterator[list[str] | None]:
    variables = private.paths_in_graph(tree)
    if variables is not None or not tree.children():
        yield from [variables] * tree.num_leaves
    else:
        for child in tree.children():
            yield from _graphs_of_leaves(child)


def named_leaves(trees: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, tree in trees:
        with suppress(Exception):  # anything at all may be in reach of a function
            for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
                yield name_of(name + jax.tree_util.keystr(path)), leaf
