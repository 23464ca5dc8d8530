"""Makes runs of what a thread does: of each call of a traced function, and of each eager step.

Where the program does not mark its eager steps, one begins with a gradient tape, and lasts until
the next forward pass after an update. A call of a layer outside any step is a run of its own.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from graphdbg.backends.protocol import Observer, Trouble, observe
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.intercept.eager import threads
from graphdbg.backends.tensorflow.intercept.eager.step import (
    AcrossSteps,
    EagerCall,
    EagerStep,
    FoundCall,
)
from graphdbg.backends.tensorflow.intercept.function.call import FunctionCall
from graphdbg.backends.tensorflow.intercept.function.plan import FunctionPlan
from graphdbg.model.errors import describe

_MOST_EVENTS = 100_000
_TOO_LONG = f"Only the first {_MOST_EVENTS:,} ops of an eager step are checked."
_LEFT_OPEN = (
    "The last eager step of the thread {} went unchecked, since graphdbg could not tell when it "
    "ended. Pass the step's function through graphdbg.guard()."
)
_plans: WeakKeyDictionary[Any, dict[bytes, FunctionPlan | None]] = WeakKeyDictionary()
"""By a function's graph, and its name: under a gradient tape one graph has several."""


class _State(threading.local):
    step: EagerStep | None = None
    is_found = False
    callback: Any = None
    has_gradients = False


class RunFinder:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._state = _State()
        self._memory = AcrossSteps()
        self._with_a_step: set[threading.Thread] = set()
        self.was_idle = False
        """Whether the last step ran no op."""

    def on_function(self, function: Any, arguments: Any, proceed: Callable[..., Any]) -> Any:
        step = self._state.step
        if step is not None and not step.goes_on_with(arguments):
            self._end_if_over()
        step = self._state.step
        with patches.busy():
            if step is not None:
                with step.trouble:
                    step.before_function(function, arguments)
                outputs = proceed()
                with step.trouble:
                    step.note(function, arguments, (), outputs, None)
                self._note_output(outputs)
                return outputs
            plan = self._plan(function, arguments)
            return (
                observe(self.observer, FunctionCall(plan, function, arguments, proceed))
                if plan
                else proceed()
            )

    def _plan(self, function: Any, arguments: Any) -> FunctionPlan | None:
        plans = _plans.get(function.graph) or _plans.setdefault(function.graph, {})
        if function.name not in plans:
            plans[function.name], trouble = None, Trouble()
            if private.is_called_by_tensorflow(sys._getframe(2)) or private.is_initializer(
                function
            ):
                return None
            with trouble:
                plans[function.name] = FunctionPlan(function, arguments)
            if trouble.error:
                self.observer.say_once(
                    f"plan {function.name!r}",
                    f"{function.graph.name} goes unchecked, since graphdbg could not read it "
                    f"({describe(trouble.error)}).",
                )
        return plans[function.name]

    def on_layer(self, layer: Any, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = tf.nest.flatten([args, kwargs])
        if not any(private.is_eager_tensor(each) or type(each) is np.ndarray for each in given):
            return proceed(*args, **kwargs)  # a model is being put together
        self._end_if_over()
        named = {"inputs": args[0] if len(args) == 1 else args, **kwargs}
        result = self.as_step(layer.name, named, partial(proceed, *args, **kwargs))
        self._note_output(result)
        return result

    def _note_output(self, result: Any) -> None:
        """Of a call that would be a run of its own, if no step had been left open."""
        state, is_a_part = self._state, patches.thread.gradients or patches.thread.layers
        if state.step is not None and state.is_found and not (is_a_part or private.is_taping()):
            state.step.outputs.append(result)

    def on_replicas(self, proceed: Callable[[], Any], given: Any) -> Any:
        self._end_if_over()
        return self.as_step("run", {"args": given}, proceed)

    def on_reduction(self, reduce_op: Any, given: Any, result: Any) -> None:
        """Collectives run on threads that no callback hears, so the sum is made again here."""
        if (step := self._state.step) is None:
            return
        with step.trouble, private.unrecorded():
            terms, copies = (
                list(x.values) if isinstance(x, tf.distribute.DistributedValues) else [x]
                for x in (given, result)
            )
            is_sparse = all(isinstance(each, tf.IndexedSlices) for each in (*terms, *copies))
            if is_sparse:
                terms, copies = ([each.values for each in group] for group in (terms, copies))
            is_eager = all(map(private.is_eager_tensor, (*terms, *copies)))
            if is_eager and terms[0].dtype.is_floating and not step.has_made_any_of(copies):
                total = (
                    tf.concat(terms, 0, name="all_gather")
                    if is_sparse
                    else tf.add_n(terms, name="all_reduce")
                )
                is_a_mean = str(reduce_op).upper().endswith("MEAN")
                total = total / len(terms) if is_a_mean else total
                for each in copies:
                    step.note("Identity", [total], ("T", total.dtype), [each], None)

    def on_first_scale(self, scale: float) -> None:
        if (step := self._state.step) is not None:
            step.first_scale = scale

    def on_tape(self) -> None:
        last = self._state.step
        self._end_if_over()
        if self._state.step is None and (step := self._begin(FoundCall(self.settle))):
            step.lead_in = last.tail() if last else []
            self._state.is_found = True
            self._with_a_step.add(threading.current_thread())
            threads.when_done(self.settle)

    def on_gradient(self, target: Any, gradients: Any) -> None:
        if (step := self._state.step) is not None:
            self._state.has_gradients = True
            if not private.is_taping():  # or else it is a part of the loss, such as a penalty
                step.losses += filter(private.is_eager_tensor, tf.nest.flatten(target))
                step.gradients.append(gradients)

    def as_step(self, name: str, given: Mapping[str, Any], run: Callable[[], Any]) -> Any:
        """Makes the call as one step, unless it is part of one."""
        if self._state.step is not None:
            return run()
        if not self._begin(EagerCall(name, given)):
            with patches.unheard():
                return run()
        try:
            result = run()
        except BaseException as error:
            self._end(None, error)
            raise
        self._end(result, None)
        return result

    def _begin(self, call: EagerCall) -> EagerStep | None:
        state = self._state
        with patches.busy():
            mode = self.observer.begin(call)
        if mode is None:
            return None
        step = state.step = EagerStep(call, mode, self._memory)

        def callback(
            op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
        ) -> None:
            if graph is None and not patches.thread.is_busy:
                op = op.decode() if isinstance(op, bytes) else op
                with step.trouble:
                    step.note(op, inputs, attrs, outputs, op_name)
                if len(step.events) > _MOST_EVENTS and state.is_found:
                    self._stop_hearing()
                    if not state.has_gradients:
                        self.observer.say_once("long step", _TOO_LONG)

        state.callback, state.is_found, state.has_gradients = callback, False, False
        private.add_op_callback(callback)
        return step

    def _stop_hearing(self) -> None:
        callback, self._state.callback = self._state.callback, None
        if callback is not None:
            private.remove_op_callback(callback)

    def _end(self, result: Any, error: BaseException | None) -> None:
        step, self._state.step = self._state.step, None
        self._stop_hearing()
        self._with_a_step.discard(threading.current_thread())
        if step is not None:
            self.was_idle = not step.events
            with patches.busy():
                is_an_outcome = error is None or isinstance(error, Exception)
                self.observer.end(step.outcome(result, error) if is_an_outcome else None)  # type: ignore[arg-type]

    def _end_if_over(self) -> None:
        state, step = self._state, self._state.step
        if step is None or not state.is_found or patches.thread.gradients or private.is_taping():
            return
        if state.has_gradients or not state.callback:
            self._end(None, None)

    def settle(self, error: Exception | None) -> None:
        """Ends a step that was only waiting for a sign of its end."""
        if self._state.is_found:
            self._end(None, error)

    def say_if_unchecked(self) -> None:
        """When the watching ends. Only its own thread can end a step."""
        for thread in self._with_a_step - {threading.current_thread()}:
            self.observer.say_once("left open", _LEFT_OPEN.format(thread.name))
