"""The non-finite values of a run that the program would feel."""

from graphdbg.model.run import Run, TensorRecord


def symptoms(run: Run) -> list[TensorRecord]:
    """The non-finite results, then the state that the run left non-finite."""
    if not run.non_finite:
        return []
    names = [run.graph.aliases.get(name, name) for name in run.fetches]
    results = [run.by_name[name][-1] for name in names if name in run.by_name]
    state = [writes[-1] for writes in run.writes.values()]
    failed = run.graph.nodes.get(run.error.node or "") if run.error else None
    # A check that raised, such as check_numerics, leaves no result but its bad input.
    checked = [run.seen_by(len(run.records), name) for name in failed.inputs] if failed else []
    found = dict.fromkeys(each for each in [*results, *state, *checked] if each)
    return [record for record in found if record.order in run.non_finite]
