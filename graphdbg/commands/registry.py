"""Every command, in the order in which `help` lists them."""

from graphdbg.commands import helping, listing, nodes, printing, running

COMMANDS = (
    running.RUN,
    running.RUN_INFO,
    listing.LIST_TENSORS,
    printing.PRINT_TENSOR,
    printing.PRINT_FEED,
    printing.EVAL,
    nodes.NODE_INFO,
    running.SAVE,
    helping.HELP,
    running.EXIT,
)
