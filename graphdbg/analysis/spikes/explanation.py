"""What a run says about its spike: the samples behind the loss, and the layers' gradients."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphdbg.analysis.elements import value_of
from graphdbg.analysis.spikes.samples import Shares, shares_of
from graphdbg.analysis.training import loss_of, number_in
from graphdbg.model.ordering import grouped
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.spike import Leap, Spike
from graphdbg.model.values import sum_of_squares

MOST_LAYERS = 3
_GROWTH = 2.0
_LEAST_SHARE = 0.5
_LAST_PART = re.compile(r"[./][^./]*$")


@dataclass
class SpikeReport:
    run: Run
    spike: Spike

    @cached_property
    def loss(self) -> TensorRecord | None:
        return loss_of(self.run, self.spike.loss)

    @cached_property
    def samples(self) -> list[Shares]:
        return shares_of(self.run, self.loss) if self.loss and not self.lacks_the_leap else []

    @property
    def lacks_the_leap(self) -> bool:
        """Whether the run is a micro-batch with less than its share of the step's loss."""
        if not (self.loss and self.run.micro_batch and self.spike.loss):
            return False
        share = number_in(self.run, self.loss) / self.spike.loss
        return share * self.run.micro_batch[1] < _LEAST_SHARE

    @cached_property
    def layers(self) -> list[Leap]:
        """The norm of each one's gradients, those that gained most first. Where the earlier
        norms are not known, `low` and `high` are NaN, and the largest comes first."""
        gradients = self.spike.gradients or self._gradients_of_the_run()
        by_layer = grouped((_LAST_PART.sub("", x.name) or x.name, x) for x in gradients)
        layers = [
            Leap(name, *(math.hypot(*column) for column in list(zip(*own, strict=True))[1:]))
            for name, own in by_layer.items()
        ]
        layers = [each for each in layers if math.isfinite(each.value)]
        return sorted(layers, key=lambda each: np.nan_to_num(each.high) - each.value)

    @property
    def grown(self) -> list[Leap]:
        return [each for each in self.layers if each.value > _GROWTH * each.high]

    def _gradients_of_the_run(self) -> Iterable[Leap]:
        for name, record in self.run.gradients.items():
            if (value := value_of(self.run, record)) is not None:
                yield Leap(name, math.sqrt(sum_of_squares(value)), math.nan, math.nan)

    def as_json(self) -> dict[str, Any]:
        rows = next((each for each in self.samples if not each.is_by_column), None)
        columns = next((each for each in self.samples if each.is_by_column), None)
        return {
            "leaps": list(map(_leap_json, self.spike.leaps)),
            "batch": self.samples[0].batch if self.samples else None,
            "samples": rows and _outliers_json(rows, "sample"),
            "columns": columns and _outliers_json(columns, "column"),
            "layers": list(map(_leap_json, self.layers)),
        }


def _outliers_json(found: Shares, key: str) -> list[dict[str, Any]]:
    return [{key: each, "share": found.shares[each]} for each in found.outliers]


def _leap_json(leap: Leap) -> dict[str, Any]:
    numbers = {"value": leap.value, "low": leap.low, "high": leap.high}
    return {"name": leap.name} | {k: x if math.isfinite(x) else None for k, x in numbers.items()}
