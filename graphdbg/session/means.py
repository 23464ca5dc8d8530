"""Works out each batch's own numbers from the means over an epoch that a trainer reports."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from graphdbg.analysis.spikes.detection import loss_among
from graphdbg.analysis.training import loss_of
from graphdbg.backends.protocol import Averaging
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run
from graphdbg.model.values import Array, scalar_floats

TOO_COARSE = (
    "The trainer gives only the mean loss of the epoch, from which this batch's own cannot be "
    "worked out. A spike may go unseen until the next epoch."
)
Feeds = Callable[[], Mapping[str, Array]]
_ROUNDING = 0.1
_PRECISION = 2.0**-22


class RunningMeans:
    """The mean so far hides a spike, and jumps when an epoch begins."""

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = defaultdict(_Series)

    def undo(
        self, averaging: Averaging, values: Mapping[str, Array], feeds: Feeds = dict
    ) -> dict[str, Array]:
        """The scalars of this batch alone, with `loss` among them if it is sure to be right."""
        series = self._series[averaging.is_training, *values]
        numbers = series.of_the_batch(averaging, scalar_floats(values), feeds)
        is_trusted = averaging.is_training and averaging.is_sure
        if is_trusted and (loss := loss_among(numbers)) is not None:
            numbers[LOSS] = loss
        return {tag: np.array(each) for tag, each in numbers.items()}


def name_the_loss(run: Run, loss: float) -> None:
    """Makes `loss` stand for the tensor with the batch's own loss, as it does in the history."""
    record, graph = loss_of(run, loss), run.graph
    if record is None or record.output_slot or f"{LOSS}:0" in run.by_name:
        return
    nodes = [x._replace(aliases=()) for x in graph.nodes.values() if LOSS in x.aliases]
    run.graph = graph.with_nodes([*nodes, graph.nodes[record.node_name]._replace(aliases=(LOSS,))])


class _Series:
    def __init__(self) -> None:
        self._calls = 0
        self._samples = self._rows = 0.0
        """In the epoch so far, and in its latest batch."""
        self._before: Mapping[str, float] = {}
        self._no_means: set[str] = set()
        """What a program's own step function has turned out to give as it is."""

    def _count(self, averaging: Averaging, feeds: Feeds) -> float:
        """Returns how many batches like the latest the means are over."""
        earlier = self._samples if averaging.calls > 1 else 0
        if averaging.samples:
            self._rows = max(averaging.samples() - earlier, 0)
        elif averaging.calls == 1 or averaging.may_be_short:  # a look at the batch may copy it
            self._rows = next((len(each) for each in feeds().values() if each.ndim), 0)
        self._samples = earlier + self._rows
        return self._samples / self._rows if self._rows and earlier else averaging.calls

    def of_the_batch(
        self, averaging: Averaging, means: Mapping[str, float], feeds: Feeds
    ) -> dict[str, float]:
        before, follows_on = self._before, averaging.calls == self._calls + 1
        self._calls, self._before, count = averaging.calls, means, self._count(averaging, feeds)
        if averaging.calls == 1:
            return dict(means)
        if not follows_on:
            return {}
        found = {}
        for tag, mean in means.items():
            earlier = before.get(tag, mean)
            own = count * mean - (count - 1) * earlier if math.isfinite(mean) else mean
            if abs(own) < _PRECISION * count * abs(mean):  # lost in the sum, as after a huge loss
                continue
            if own < -_ROUNDING * mean < 0 < earlier:
                self._no_means.add(tag)
            if tag in self._no_means:
                found[tag] = mean
            else:
                found[tag] = max(own, 0) if mean > 0 else own
        return found
