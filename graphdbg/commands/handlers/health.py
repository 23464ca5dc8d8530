"""`health`."""

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from graphdbg.analysis.health.flags import HealthFlag
from graphdbg.analysis.health.tree import Health, ModuleHealth
from graphdbg.commands.handlers.explaining import report_on
from graphdbg.commands.shell.command import Arguments, Command, Operand
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import GraphdbgError, unknown_name
from graphdbg.model.modules import dotted, enclosing
from graphdbg.model.notes import ONE_MICRO_BATCH
from graphdbg.model.ordering import grouped
from graphdbg.model.run import Run
from graphdbg.model.values import largest_finite
from graphdbg.text.page import Line, Page, Span, fitting, joined, line, warning_lines
from graphdbg.text.table import Cell, Column, small_table
from graphdbg.text.words import counted, first_few

_MOST_ROWS = 40
_MOST_FLAGS = 6
_NO_UPDATE = (
    "No weight is updated in this run. That is normal if gradients are being accumulated, or if "
    "the run stops before the update. Otherwise, check that the optimizer's step is called."
)
_COLUMNS = [
    Column("Module", shortens=True),
    Column("Shape", drop=4),
    Column("RMS", True),
    Column("Zeros", True),
    Column("Weight", True, drop=2),
    Column("Gradient", True),
    Column("Update", True, drop=1),
    Column("f16 room", True, drop=3),
    Column("Flags", shortens=True),
]
_known: WeakKeyDictionary[Run, Health] = WeakKeyDictionary()


def _opening(scope: str, label: str) -> Span:
    return Span(label, "command", ("health", "--", dotted(scope)) if scope else ("health",))


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3g}" if not value or 0.01 <= value < 1000 else f"{value:.1e}"


def _room(largest: float | None) -> Cell:
    if not largest:
        return ""
    room = largest_finite("float16") / largest
    if room < 1:
        return Span("none", "warning")
    return f"{room:.2g}x" if room < 10 else f"{room:.0f}x" if room < 1000 else ">999x"


def _rows(
    module: ModuleHealth, depth: int, indent: int = 0
) -> Iterator[tuple[ModuleHealth, int, bool]]:
    """The modules down to a depth, each with its indent and whether it is folded."""
    for child in module.children:
        yield child, indent, bool(child.children) and depth == 1
        if depth > 1:
            yield from _rows(child, depth - 1, indent + 1)


def _shown(top: ModuleHealth) -> list[tuple[ModuleHealth, int, bool]]:
    """The rows to show: as deep as fits, and always below the outermost wrappers."""
    depth, rows = 1, list(_rows(top, 1))
    while len(deeper := list(_rows(top, depth + 1))) > len(rows):
        if len(deeper) > _MOST_ROWS and len(rows) > depth + 2:
            break
        depth, rows = depth + 1, deeper
    return rows


def _cells(module: ModuleHealth, indent: int, is_folded: bool) -> list[Cell]:
    label, found = module.scope.rpartition("/")[2], module.activation
    if module.children:
        name = _opening(module.scope, f"{label} +" if is_folded else label)
    else:
        name = Span(label, "name", module.output and ("pt", "--", module.output.tensor_name))
    flags = [x for x in module.flags if is_folded or x.scope == module.scope]
    return [
        [Span(" " * indent), name],
        str(module.output.shape).replace(" ", "") if module.output else "",
        _figure(found and found.rms),
        f"{found.zeros:.0%}" if found else "",
        _figure(module.weight_norm),
        _figure(module.gradient_norm),
        _figure(module.relative_update),
        _room(module.largest),
        Span(", ".join(dict.fromkeys(each.code.value for each in flags)), "bad"),
    ]


def _flag_lines(flags: Sequence[HealthFlag]) -> list[Line]:
    """One cause often shows in many modules, so each kind gets its share of the lines."""
    by_word = grouped((each.code.value, each) for each in flags)
    lines: list[Line] = []
    for word, alike in by_word.items():
        shown = alike[: max(_MOST_FLAGS // len(by_word), 1)]
        for flag in shown:
            name = Span(dotted(flag.scope) or "the model", "name", ("pt", "--", flag.tensor))
            lines.append(line(Span(word, "bad"), "  ", name, f": {flag.text}"))
        if more := len(alike) - len(shown):
            lines.append(line(Span(word, "bad"), f"  in {counted(more, 'more module')}"))
    return lines


def _health(context: Context, arguments: Arguments) -> Page:
    run = context.run
    if run not in _known:
        findings = report_on(context, looks_earlier=False).findings
        _known[run] = Health(run, findings)
    modules = {dotted(scope): each for scope, each in _known[run].modules.items()}
    if len(modules) == 1 and not modules[""].flags:
        raise GraphdbgError("This run has no module, scope or weight with a value. Try `lt`.")
    wanted = dotted(arguments.module or "")
    if wanted not in modules:
        raise unknown_name("module", wanted, filter(None, modules), "`health` lists them.")
    top = modules[wanted]
    rows = _shown(top) or [(top, 0, False)]
    trail = [_opening(x, x.rpartition("/")[2]) for x in reversed(list(enclosing(top.scope)))]
    place = joined([_opening("", "health"), *trail], " > ")
    count = Span(counted(len(top.flags), "flag"), "bad") if top.flags else Span("no flags", "good")
    title = line(place, f" of run #{run.number}: ", count)
    cells = [_cells(*each) for each in rows]
    used = [k for k in range(len(_COLUMNS)) if any(_has_text(each[k]) for each in cells)]
    columns, cells = [_COLUMNS[k] for k in used], [[each[k] for k in used] for each in cells]
    cautions: list[str] = [ONE_MICRO_BATCH] if run.has_note(ONE_MICRO_BATCH) else []
    if frozen := _known[run].maybe_frozen:
        names = first_few(frozen, 3)
        cautions.append(f"No gradient reaches {names}. That is right only for a frozen weight.")
    if _known[run].lacks_an_update:
        cautions.append(_NO_UPDATE)
    flags = warning_lines(cautions) + ([*_flag_lines(top.flags), []] if top.flags else [])

    def page(width: int | None) -> Page:
        return Page([*flags, *small_table(columns, cells, width=width)], [title])

    return fitting(page, context.display.fit)


def _has_text(cell: Cell) -> bool:
    return bool(cell.text if isinstance(cell, Span) else cell)


def _module_names(context: Context) -> list[str]:
    return list(map(dotted, context.run.module_outputs))


HEALTH = Command(
    "health",
    "Show how each module is doing, and flag the dead, the saturated and the stuck.",
    _health,
    [Operand("module", "The module to open.", "?", candidates=_module_names)],
    examples=["health", "health model.layers.7"],
    details="RMS and Zeros are of a module's output. Weight and Gradient are 2-norms. Update "
    "is the norm of the change over that of the weights. The room is how many times the largest "
    "output could grow before float16 overflows.",
)
