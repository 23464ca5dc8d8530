"""Makes the run of a function's call or of an eager step."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphdbg.backends.rules.raised import with_raise
from graphdbg.backends.shared import keras
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.replay.interpreter import Replay
from graphdbg.backends.tensorflow.replay.kernels import Kernels
from graphdbg.backends.tensorflow.replay.layout import laid_out
from graphdbg.backends.tensorflow.replay.recipe import READ_AFTER_A_FAILURE, BaseRecipe
from graphdbg.model.run import Run, RunBuilder, RunFacts

_TIMED = (
    "The times are those of each op on its own, in a replay. The real call fuses and overlaps them."
)


class EagerRecipe(BaseRecipe):
    @abstractmethod
    def _position(self) -> keras.Position: ...

    @abstractmethod
    def _sources(self) -> Mapping[str, tf_data.Source]:
        """By node, the pipeline that a feed or an iterator comes from."""

    @abstractmethod
    def _notes_on_a_fault(self) -> Sequence[str]: ...

    def _layout_key(self) -> object:
        """If every value was kept, an object that stands for the way in which that was done."""
        return None

    def run(self, thorough: bool) -> Run:
        plan, error = self._plan, self._error
        if self._needs.timings and error is None:
            kernels = Kernels(is_timed=True)
            Replay(plan.program, self._kept, compute=True, replaced={}, kernels=kernels).run()
            return self._built(RunBuilder(), None, [_TIMED], timings=kernels.timings)
        key = None if error else self._layout_key()
        if key and (builder := laid_out(key, plan.program, self._kept)):
            run = self._built(builder, None)
        else:
            notes = [READ_AFTER_A_FAILURE] if self._kept.failed and plan.variables.written else []
            run = self._built(self._replay.ledger.builder, self._replay, notes)
        if run.non_finite:
            graph = tf_data.with_sources(run.graph, self._sources())
            notes = [*run.notes, *self._notes_on_a_fault()]
            run = replace(run, graph=graph, notes=tuple(notes), counted=run.non_finite)
        if error and run.error and run.error.node is None:  # Python code, or an eager op
            return with_raise(run, error)
        return run

    def _facts(self) -> RunFacts:
        facts, position = super()._facts(), self._position()
        facts["step"], facts["position"] = position
        if position.text:  # Keras' own loops put the batch first
            facts["batch"] = dict.fromkeys(facts["batch"], 0)
        return facts
