"""A model's modules as a tree, with the sizes and the flags of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graphdbg.analysis.elements import holds_floats
from graphdbg.analysis.health import flags, measures
from graphdbg.analysis.health.flags import FlagCode, HealthFlag, total
from graphdbg.analysis.health.measures import Weight, weights_of
from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.finding import Finding
from graphdbg.analysis.nan.report import Report
from graphdbg.model.modules import enclosing, forward_pass
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Magnitude


@dataclass
class ModuleHealth:
    """Its weights and flags include those of the modules in it."""

    scope: str
    place: int
    """The position of its first op, in the order of execution."""
    output: TensorRecord | None = None
    activation: Magnitude | None = None
    largest: float | None = None
    """The largest element in its output, or in that of a module inside it."""
    weights: list[Weight] = field(default_factory=list)
    flags: list[HealthFlag] = field(default_factory=list)
    children: list["ModuleHealth"] = field(default_factory=list)

    @property
    def weight_norm(self) -> float | None:
        return total([each.norm for each in self.weights])

    @property
    def gradient_norm(self) -> float | None:
        return total([each.gradient for each in self.weights])

    @property
    def relative_update(self) -> float | None:
        updated = [each for each in self.weights if each.update is not None]
        update, size = total([x.update for x in updated]), total([x.norm for x in updated])
        return update / size if update is not None and size else None


class Health:
    def __init__(self, run: Run, findings: Sequence[Finding] | None = None) -> None:
        """`findings` are the run's faults, if they have been worked out already."""
        findings = Report(diagnose(run)).findings if findings is None else findings
        forward = forward_pass(run.graph)
        self._order = {name: k for k, name in enumerate(run.graph.nodes)}
        self.modules = {"": ModuleHealth("", 0)}
        """By scope. The empty one is the whole run."""
        weights = weights_of(run, set(forward))
        outputs = {scope: run.by_name[name][-1] for scope, name in run.module_outputs.items()}
        for each in weights:  # a graph with no scopes still has a row for each weight
            if made := run.by_name.get(f"{each.user}:0"):
                outputs.setdefault(each.scope, made[-1])
            for module in self._around(each.scope, each.user):
                module.weights.append(each)
        outputs = {scope: record for scope, record in outputs.items() if holds_floats(record)}
        sizes = {record: measures.activation(run, record) for record in set(outputs.values())}
        for scope, record in outputs.items():
            own, *outer = self._around(scope, record.node_name)
            own.output, own.activation = record, sizes[record]
            if activation := own.activation:
                for module in (own, *outer):
                    module.largest = max(module.largest or 0, activation.largest)
        has_overflowed = any(each.cause.overflows for each in findings)
        found = [
            *flags.of_faults(run, findings),
            *flags.of_activations(run, forward, sizes, weights),
            *flags.of_weights(run, weights, has_overflowed),
        ]
        for flag in flags.without_fresh_zeros(run, found, weights, set(forward)):
            node = run.executions(flag.tensor)[0].node_name
            for module in self._around(flag.scope, node, moves=False):
                module.flags.append(flag)
        is_explained = any(each.code is FlagCode.NOT_UPDATED for each in found) or bool(findings)
        has_changed = any(each.is_written and each.update != 0 for each in weights)
        is_training = bool(weights and run.graph.gradient_nodes)
        self.lacks_an_update = is_training and not (has_changed or is_explained)
        """No weight changed. That is no flag, since accumulating gradients looks the same."""
        idle = (x for x in weights if not (x.has_gradient or x.is_differentiated or x.is_written))
        unsure = (x for x in idle if x.is_trainable is None and run.node(x.name).may_learn)
        self.maybe_frozen = [each.name for each in unsure] if is_training else []
        """Weights that get no gradient, where the framework does not say whether they should."""
        for module in self.modules.values():
            module.children.sort(key=lambda each: each.place)

    def _around(self, scope: str, node: str, moves: bool = True) -> Iterator[ModuleHealth]:
        """The module of that scope, and then each around it. They are made if need be."""
        place, inner = self._order[node], None
        for each in (*enclosing(scope), ""):
            is_new = each not in self.modules
            module = self.modules.setdefault(each, ModuleHealth(each, place))
            module.place = min(module.place, place) if moves else module.place
            module.children += [inner] if inner else []
            inner = module if is_new else None
            yield module
