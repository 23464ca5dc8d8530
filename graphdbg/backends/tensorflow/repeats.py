"""Skips TensorFlow's checking of arguments for a call that is just like an earlier one.

That checking is a tenth of a small model's step, and saving it pays for most of `guard`.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow import private

_MOST_KEPT = 64


class _Checked(NamedTuple):
    leaves: list[Any]
    """Holding them keeps their ids, which are the key, from being used again."""
    targets: list[Any]
    tensors: list[Any]
    fed: list[tuple[Any, Any]]
    """Each fed tensor's reference and NumPy dtype."""
    places: list[int | None]
    """Where each leaf's value is among the tensors'."""


class Repeats:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._checked: dict[Hashable, _Checked] = {}

    def run(self, fetches: Any, feed_dict: Any, flat_run: private.FlatRun) -> Any:
        """Like `private.run_through`."""
        is_sequence = type(fetches) in (list, tuple)
        leaves = list(fetches) if is_sequence else [fetches]
        key = _key(leaves, feed_dict or {}) if private.runs_as_usual(self._session) else None
        checked = self._checked.get(key)
        if checked is None:

            def remember_and_run(targets: Any, tensors: Any, feeds: Any) -> list[Any]:
                if key is not None:
                    self._remember(key, leaves, targets, tensors, feeds, feed_dict or {})
                return flat_run(targets, tensors, feeds)

            return private.run_through(self._session, fetches, feed_dict, remember_and_run)
        given = zip(checked.fed, feed_dict.values() if feed_dict else (), strict=True)
        feeds = {reference: np.asarray(value, dtype) for (reference, dtype), value in given}
        values = flat_run(checked.targets, checked.tensors, feeds)
        results = [None if place is None else values[place] for place in checked.places]
        return type(fetches)(results) if is_sequence else results[0]

    def _remember(
        self, key: Hashable, leaves: Any, targets: Any, tensors: Any, feeds: Any, feed_dict: Any
    ) -> None:
        places: dict[int, int | None] = {id(each): place for place, each in enumerate(tensors)}
        places |= dict.fromkeys(map(id, targets))
        is_plain = (
            all(id(leaf) in places for leaf in leaves)
            and not any(each.op.type.startswith("GetSessionHandle") for each in tensors)
            and [id(reference.deref()) for reference in feeds] == list(map(id, feed_dict))
        )
        if is_plain:
            if len(self._checked) >= _MOST_KEPT:
                self._checked.clear()
            fed = [(reference, value.dtype) for reference, value in feeds.items()]
            order = [places[id(leaf)] for leaf in leaves]
            self._checked[key] = _Checked(leaves, targets, tensors, fed, order)


def _key(leaves: list[Any], feed_dict: Any) -> Hashable | None:
    """None unless the fetches are tensors and ops, and the feeds are numeric arrays or floats."""
    if type(feed_dict) is not dict or not all(
        isinstance(x, tf.Tensor | tf.Operation) for x in leaves
    ):
        return None
    feeds = []
    for tensor, value in feed_dict.items():
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            feeds.append((id(tensor), value.shape))
        elif type(value) in (float, bool):
            feeds.append((id(tensor), ()))
        else:
            return None
    return tuple(map(id, leaves)), tuple(feeds)
