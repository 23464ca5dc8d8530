"""Finds the series of points that a typed name stands for."""

import re
from collections.abc import Sequence
from contextlib import suppress

from graphdbg.commands.state.context import Context
from graphdbg.model.errors import GraphdbgError, UnknownNameError, unknown_name
from graphdbg.model.history import Series, point_of
from graphdbg.model.run import TensorRecord

_HOW_TO_WATCH = "`tags` lists what has a history, and `watch REGEX` starts one."


def series_for(context: Context, name: str) -> list[tuple[str, Series]]:
    """Looks for a tag, then for a tensor of the dump's runs, then for tags that match."""
    tags = context.open_history().tags
    known = sorted(tag for tag in tags if any(each.points for each in tags[tag].values()))
    aliases = context.current.graph.aliases if context.current else {}
    chosen = [tag for tag in (name, f"{name}:0", aliases.get(name)) if tag in tags][:1]
    if not chosen and (series := _from_runs(context, name)):
        return [(name, series)]
    if not chosen:
        with suppress(re.error):
            chosen = list(filter(re.compile(name).match, known))
    found = [
        (f"{tag} ({source})" if source else str(tag), series)
        for tag in chosen or _containing(name, known)
        for source, series in sorted(tags[str(tag)].items())
        if series.points
    ]
    if not found:
        raise unknown_name("history", name, known, _HOW_TO_WATCH)
    return found


def _containing(name: str, tags: Sequence[str]) -> list[str]:
    """The tags that end in the name, or else those that have it as a word. Case is ignored."""
    word = re.escape(name)
    for pattern in (rf"(^|/){word}(:0)?$", rf"(?<![a-z\d]){word}(?![a-z\d])"):
        if name and (found := [tag for tag in tags if re.search(pattern, tag, re.IGNORECASE)]):
            return found
    return []


def loop_records(context: Context, name: str) -> Sequence[TensorRecord]:
    """Each execution of a tensor that ran more than once in the run on show."""
    try:
        records = context.current.iterations(name) if context.current else ()
    except UnknownNameError:
        return ()
    return records if len(records) > 1 else ()


def over_iterations(context: Context, name: str) -> tuple[str, Series]:
    run = context.run
    records = run.iterations(name)
    if len(records) == 1:
        raise GraphdbgError(
            f"{name} has only one value in run #{run.number}. Without -i, plot draws it over runs."
        )
    points = []
    for position, record in enumerate(records):
        context.display.progress(f"Reading iteration {position:,} of {len(records):,}")
        if not record.missing and (point := point_of(position, run.value(record), exact=False)):
            points.append(point)
    if not points:
        raise GraphdbgError(f"{name} has no numbers in run #{run.number}.")
    return name, Series(points)


def spans_runs(context: Context, name: str) -> bool:
    """Whether a tensor has a value in more than one run."""
    tags, tensor_name = context.open_history().tags, context.run.executions(name)[0].tensor_name
    if sources := tags.get(name) or tags.get(tensor_name):
        return any(len(series.points) > 1 for series in sources.values())
    series = _from_runs(context, name)
    return series is not None and len(series.points) > 1


def _from_runs(context: Context, name: str) -> Series | None:
    current = context.current
    if current is None or not context.source.has_dump:
        return None
    try:
        tensor_name = current.executions(name)[0].tensor_name
    except UnknownNameError:
        return None
    series = Series()
    for run in context.source.open_dump().readable_runs(lambda problem: None):
        context.display.progress(f"Reading run #{run.number:,}")
        records = run.by_name.get(tensor_name, ()) if run.session == current.session else ()
        if not records or records[-1].missing:
            continue
        if point := point_of(run.number, run.value(records[-1])):
            series.add(point)
    return series if series.points else None
