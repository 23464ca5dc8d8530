"""Every command, in the order in which `help` lists them, and a console that has them."""

from graphdbg.commands.handlers import (
    browsing,
    comparing,
    explaining,
    health,
    helping,
    injecting,
    opening,
    plotting,
    profiling,
    running,
    runs,
    settings,
    watching,
)
from graphdbg.commands.handlers.graph import nodes, scopes, sources, trees
from graphdbg.commands.handlers.tensors import listing, printing
from graphdbg.commands.shell.command import Command
from graphdbg.commands.shell.console import Console
from graphdbg.commands.state.context import Context

COMMANDS: tuple[Command, ...] = (
    running.RUN,
    running.RUN_INFO,
    explaining.WHY,
    health.HEALTH,
    listing.LIST_TENSORS,
    printing.PRINT_TENSOR,
    printing.PRINT_FEED,
    printing.EVAL,
    injecting.INJECT,
    nodes.NODE_INFO,
    trees.LIST_INPUTS,
    trees.LIST_OUTPUTS,
    sources.LIST_SOURCE,
    sources.PRINT_SOURCE,
    scopes.GRAPH,
    watching.WATCH,
    watching.TAGS,
    plotting.PLOT,
    plotting.HIST,
    plotting.HEAT,
    profiling.LIST_PROFILE,
    runs.RUNS,
    comparing.DIFF,
    running.SAVE,
    browsing.PREV,
    browsing.NEXT,
    browsing.MOUSE,
    settings.CONFIG,
    settings.VERSION,
    helping.help_on(lambda: COMMANDS),
    running.EXIT,
)


def console_for(context: Context) -> Console:
    return Console(context, COMMANDS, opening.opening)
