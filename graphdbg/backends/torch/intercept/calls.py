"""What is known of a step before it runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphdbg.backends.torch import tensors
from graphdbg.backends.torch.containers import named_tensors
from graphdbg.model.values import Array


class StepCall:
    """A step that the program has marked, as by guarding a function."""

    is_found = False
    is_a_trainers = False
    """A trainer's own code makes its losses, results and updates, and may be compiled whole."""
    trains_for_a_trainer = False
    batch_axis: int | None = None
    unheard_scale: Any = None
    """The loss scale, if compiled code applies it, where nothing hears that."""

    def __init__(
        self,
        name: str,
        given: Mapping[str, Any],
        in_reach: Callable[[], Iterable[tuple[str, Any]]] = tuple,
    ) -> None:
        """`in_reach` gives names that the program knows its models and tensors by."""
        self.name, self.in_reach, self._given = name, in_reach, given

    def fetch_names(self) -> Sequence[str]:
        return [self.name]

    def forget_arguments(self) -> None:
        self._given = {}

    def fed_tensors(self) -> list[tuple[str, Any]]:
        return [pair for item in self._given.items() for pair in named_tensors(*item)]

    def feeds(self) -> Mapping[str, Array]:
        readable = (pair for pair in self.fed_tensors() if tensors.can_be_copied(pair[1]))
        return {f"{name}:0": tensors.to_host(tensor) for name, tensor in readable}


class FoundCall(StepCall):
    """A step that the program has not marked."""

    is_found = True

    def __init__(
        self, given: Mapping[str, Any], give_way: Callable[[Exception | None], None]
    ) -> None:
        super().__init__("step", given)
        self.give_way = give_way
