"""`help`."""

from collections.abc import Callable, Sequence

from graphdbg.commands.shell.command import Arguments, Command, Operand, command_names, find_command
from graphdbg.commands.shell.usage import command_help, overview
from graphdbg.commands.state.context import Context
from graphdbg.text.page import Page


def help_on(commands: Callable[[], Sequence[Command]]) -> Command:
    """The commands are asked for later, since `help` is one of them."""

    def handler(context: Context, arguments: Arguments) -> Page:
        if arguments.command is None:
            return overview(commands(), context.display.width)
        return command_help(find_command(commands(), arguments.command), context.display.width)

    name = Operand(
        "command", "The command to explain.", "?", candidates=lambda _: command_names(commands())
    )
    return Command(
        "help h", "List the commands, or explain one.", handler, [name], examples=["help pt"]
    )
