"""Hunt a real NaN in a small GAN, on the built-in session."""

import argparse
from contextlib import suppress

from graphdbg.backends.registry import stand_in_for
from graphdbg.cli.prompting import add_prompt_arguments
from graphdbg.commands.state.stop import Reason
from graphdbg.session.debugger.observer import Debugger
from graphdbg.session.options import Options

_GUIDE = {
    Reason.START: (
        "This GAN's loss turns NaN after some training. To find out why, type:\n"
        "    run -f has_inf_or_nan"
    ),
    Reason.HIT: (
        "Type why, or hunt by hand:\n"
        "    pt d_loss/Log -a   ni d_loss/Log   pt Discrim/add_2   ni -t Discrim/add_2"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompt_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from graphdbg.cli.gan_demo import train

    debugger = Debugger(Options(ui=arguments.ui, commands=arguments.commands))
    debugger.guide = _GUIDE
    with suppress(SystemExit):  # leaving the demo is no failure
        train(lambda session: stand_in_for(session, debugger))
    return 0
