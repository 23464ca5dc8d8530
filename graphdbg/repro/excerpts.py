"""Chooses the ops of a run that tell its fault."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum
from functools import cache, cached_property

from graphdbg.analysis.elements import Operation, holds_floats, is_a_literal, value_if_kept
from graphdbg.analysis.nan.because.links import BecauseLink
from graphdbg.analysis.nan.blame.leaks import forward_takers
from graphdbg.analysis.nan.causes.cause import Code
from graphdbg.analysis.nan.causes.facts import original_of
from graphdbg.analysis.nan.report import Report
from graphdbg.model.graph import Forward, Kind, Node
from graphdbg.model.ops import Flow, Trait
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Missing, Run, TensorRecord
from graphdbg.repro.calls import MISFITS, Call, Writer

_MOST_OPS = 20
_MOST_OF_THE_LINE = 6
_OF_A_FORMULA = (Flow.ELEMENTWISE, Flow.SELECT, Flow.REDUCE, Flow.ALONG, Flow.RESHAPE)
_CALL_A_CUSTOM_GRADIENT = ("actual_grad_fn", "tape_grad_fn")  # TensorFlow marks it no other way
Pass = Enum("Pass", "FORWARD BACKWARD SECOND_DERIVATIVE HAND_WRITTEN")


class Sought(StrEnum):
    NOT_FINITE = "a NaN or an infinity"
    ZERO = "a zero"
    ERROR = "an error"


@dataclass(frozen=True)
class Excerpt:
    run: Run
    origin: TensorRecord
    result: TensorRecord  # what the program tests, or differentiates
    links: Sequence[BecauseLink] = ()
    guilty: Mapping[TensorRecord, tuple[int, ...]] = field(default_factory=dict)  # the bad element
    sought: Sought = Sought.NOT_FINITE
    shown_by: Pass = Pass.FORWARD
    is_given: bool = False  # no op of the run computed the origin
    upstream: TensorRecord | None = None  # the gradient that came back to the result
    has_extras: bool = False  # ops beyond the report's, which are not worth giving data away
    operands: Mapping[TensorRecord, Sequence[TensorRecord]] = field(default_factory=dict)
    """Each op's result, in order, with the tensors that its call takes."""

    @cached_property
    def inputs(self) -> list[TensorRecord]:
        taken = {x for each in self.operands.values() for x in each}
        return sorted(taken.union(filter(None, [self.result, self.upstream])) - set(self.operands))

    @cached_property
    def behind_result(self) -> set[TensorRecord]:
        """The others are links whose way to the origin is too long, or cannot be written."""
        return reachable([self.result], lambda each: self.operands.get(each, ()))

    @cached_property
    def differentiated(self) -> list[TensorRecord]:
        """The inputs that the real backward pass went on to."""
        if self.shown_by in (Pass.FORWARD, Pass.HAND_WRITTEN):
            return []
        nodes = self.run.graph.nodes
        floats = reachable([self.result], lambda x: filter(holds_floats, self.operands.get(x, ())))
        inputs = [each for each in self.inputs if each in floats]
        of_weights = reachable((x for x in nodes if nodes[x].may_learn), self.run.graph.recipients)
        varying = [each for each in inputs if nodes[each.node_name].kind is not Kind.CONSTANT]
        return [each for each in inputs if each.node_name in of_weights] or varying or inputs


def operation_of(run: Run, record: TensorRecord) -> Operation:
    """With the originals in place of inputs that are mere copies."""
    inputs = run.failed_inputs() if record.order == len(run.records) else run.inputs_of(record)
    return Operation(run, record, [each and _uncopied(run, each) for each in inputs])


def _uncopied(run: Run, record: TensorRecord) -> TensorRecord:
    """Also past the nodes that carry a value into a loop, or round it."""
    while (record := original_of(run, record)).source and (given := run.inputs_of(record)[0]):
        if given >= record or given.shape != record.shape or given.missing:
            break
        record = given
    return record


def of_an_error(report: Report) -> Iterator[Excerpt]:
    if failed := report.failed:
        run, record = report.diagnosis.run, failed.operation.record
        record = run.records[record.order - record.output_slot] if record.output_slot else record
        yield Excerpt(run, record, record, failed.links, sought=Sought.ERROR)
        if zero := failed.zero:  # which the program's own code may have refused
            record = _uncopied(run, zero.record)
            yield Excerpt(run, record, record, failed.links, {record: zero.index}, Sought.ZERO)


def of_a_nan(report: Report) -> Iterator[Excerpt]:
    """The most telling first."""
    finding = report.findings[0]
    node, run, record = finding.origin.node, finding.origin.run, finding.origin.record
    plain = Excerpt(run, record, record, finding.links, {record: finding.facts.index or ()})
    harmed = {each.record.node_name for each in report.diagnosis.symptoms.values()}
    takers = forward_takers(run, record)
    masks = (x for x, is_bad in takers if x.has(Trait.MASKS) and not is_bad)
    if finding.cause.code in (Code.GIVEN, Code.UNINITIALISED):
        # A value that came in bad is shown with the first op that computes with it.
        plain = replace(plain, is_given=True)
        if taker := next((x for x, bad in takers if bad and not x.has(Trait.COPIES)), None):
            yield replace(plain, result=taker.record)
    elif node.forward and not node.is_hand_written:
        yield from (found := list(_by_the_forward_op(plain, node.forward)))
        yield from (replace(x, shown_by=Pass.SECOND_DERIVATIVE, upstream=None) for x in found)
    elif node.forward or any(x.function in _CALL_A_CUSTOM_GRADIENT for x in node.stack):
        given = ((x, run.graph.nodes[x.node_name]) for x in operation_of(run, record).given)
        came_back = (x for x, maker in given if maker.forward and not maker.is_hand_written)
        yield replace(plain, shown_by=Pass.HAND_WRITTEN, upstream=_like(run, record, came_back))
    elif harmed <= run.graph.backward and (mask := next(masks, None)):
        # The mask has hidden it from the results, though not from the gradients.
        yield replace(plain, result=mask.record, shown_by=Pass.BACKWARD)
    yield plain


def _like(run: Run, like: TensorRecord, among: Iterable[TensorRecord]) -> TensorRecord | None:
    alike = (x for x in among if (x.shape, x.dtype) == (like.shape, like.dtype))
    return next((x for x in alike if not x.missing and x.order not in run.non_finite), None)


def _by_the_forward_op(plain: Excerpt, forward: Forward) -> Iterator[Excerpt]:
    run, origin, backward = plain.run, plain.origin, plain.run.graph.backward
    of_others = backward - (own := set(run.graph.gradient_nodes[forward.name]))

    def given_to(records: Iterable[TensorRecord]) -> list[TensorRecord]:
        return [x for each in records if each.node_name in own for x in Operation(run, each).given]

    def contents(records: Iterable[TensorRecord]) -> set[bytes]:
        return {value.tobytes() for x in records if (value := value_if_kept(run, x)) is not None}

    taken = reachable([origin], lambda each: given_to([each]))
    before = [x for x in taken if x.node_name not in backward and not is_a_literal(run, x)]
    outputs = [x for x in run.records if x.node_name == forward.name and holds_floats(x)]
    if any(each.iteration for each in outputs):
        # A loop's gradient takes its tensors from a stack, so only values tell the iteration.
        seen = contents(x for x in taken if x.node_name not in of_others)
        outputs = [max(outputs, key=lambda x: len(seen & contents([x, *Operation(run, x).given])))]
    else:
        taken.update(given_to(run.records))
    if forward.name not in run.graph.nodes and len(before) == 1:
        # A session that only trains leaves out the last forward ops. A unary one can be put back.
        node = Node(forward.name, forward.op_type, (before[0].tensor_name,), stack=forward.stack)
        made = (before[0].dtype, before[0].shape, Missing.UNUSED)
        outputs = [TensorRecord(len(run.records), node.name, 0, 0, *made)]
        run = replace(run, graph=run.graph.with_nodes([node]), records=[*run.records, *outputs])
    links = [each for each in plain.links if each.record.node_name not in own]
    for output in outputs:
        near = [x for x in (*operation_of(run, output).given, output) if x.shape == origin.shape]
        guilty = dict.fromkeys(near[:1], plain.guilty[origin])
        upstream = _like(run, output, (x for x in sorted(taken) if x.node_name in of_others))
        yield Excerpt(run, output, output, links, guilty, shown_by=Pass.BACKWARD, upstream=upstream)


def with_ops(excerpt: Excerpt, writer: Writer) -> Iterator[Excerpt]:
    """With as much of the story as can be written, and then with less and less."""
    run, origin = excerpt.run, excerpt.origin
    given = (excerpt.upstream, origin if excerpt.is_given else None)

    @cache
    def operands(record: TensorRecord) -> list[TensorRecord]:
        """None at all, if it is no op that can be written."""
        operation, used = operation_of(run, record), dict[TensorRecord, str]()
        if operation.is_made and not record.source and record not in given:
            with suppress(*MISFITS):
                Call(writer, operation, lambda each: used.setdefault(each, "x")).text()
                return list(used)
        return []

    def from_there_on(first: TensorRecord) -> set[TensorRecord]:
        found = {first}
        for each in sorted(reachable([excerpt.result], lambda x: operands(x) if x > first else ())):
            if found.intersection(operands(each)):
                found.add(each)
        return found

    def place(record: TensorRecord) -> object:
        node = run.graph.nodes[record.node_name]
        inner = (node.library_location, node.forward, run.graph.scope(node.name))
        return (node.location, *inner) if node.location else record

    def in_its_formula(record: TensorRecord) -> list[TensorRecord]:
        beside = (each for each in operands(record) if place(each) == place(record))
        return [each for each in beside if Operation(run, each).flow in _OF_A_FORMULA]

    core = {excerpt.result, *from_there_on(origin)}
    named = [_uncopied(run, each.record) for each in excerpt.links if each.record.order >= 0]
    story = wide = core.union(named)
    for link, way in zip(named, map(from_there_on, named), strict=True):
        story = story | way if operands(link) and len(story | way) <= _MOST_OPS else story
        wide = wide | way if len(wide | way) <= _MOST_OPS else wide
    # A fix often goes into the arithmetic that leads up to the origin in its own line.
    line = sorted(reachable([origin], in_its_formula))[-_MOST_OF_THE_LINE:]
    choices = [story.union(wide, line), story.union(line), story, core.union(named), core]
    for chosen in dict.fromkeys(frozenset(filter(operands, each)) for each in choices):
        # What the dump has no value for is computed again.
        made = sorted(reachable(chosen, lambda each: [x for x in operands(each) if x.missing]))
        ops = {each: operands(each) for each in made}
        found = replace(excerpt, operands=ops, has_extras=not chosen <= story)
        is_whole = all(ops.values()) and origin in found.behind_result
        if is_whole and (excerpt.is_given or origin in made) and len(made) <= 2 * _MOST_OPS:
            yield found
