"""Every command, in the order in which `help` lists them."""

from graphdbg.commands import (
    browsing,
    helping,
    listing,
    nodes,
    printing,
    profiling,
    running,
    runs,
    settings,
    sources,
    trees,
)

COMMANDS = (
    running.RUN,
    running.RUN_INFO,
    listing.LIST_TENSORS,
    printing.PRINT_TENSOR,
    printing.PRINT_FEED,
    printing.EVAL,
    nodes.NODE_INFO,
    trees.LIST_INPUTS,
    trees.LIST_OUTPUTS,
    sources.LIST_SOURCE,
    sources.PRINT_SOURCE,
    profiling.LIST_PROFILE,
    runs.RUNS,
    running.SAVE,
    browsing.PREV,
    browsing.NEXT,
    browsing.MOUSE,
    settings.CONFIG,
    settings.VERSION,
    helping.HELP,
    running.EXIT,
)
