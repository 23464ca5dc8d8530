"""Every command, in the order in which `help` lists them."""

from graphdbg.commands import browsing, helping, listing, nodes, printing, running

COMMANDS = (
    running.RUN,
    running.RUN_INFO,
    listing.LIST_TENSORS,
    printing.PRINT_TENSOR,
    printing.PRINT_FEED,
    printing.EVAL,
    nodes.NODE_INFO,
    running.SAVE,
    browsing.PREV,
    browsing.NEXT,
    browsing.MOUSE,
    helping.HELP,
    running.EXIT,
)
