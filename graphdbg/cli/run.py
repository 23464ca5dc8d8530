"""Debug a script with no edit, by watching all that it runs on any framework."""

import argparse
import builtins
import os
import runpy
import sys
import types
from dataclasses import fields
from importlib.machinery import SourceFileLoader

from graphdbg.backends.shared.stacks import drop_own_frames
from graphdbg.cli.prompting import add_prompt_arguments
from graphdbg.model.errors import GraphdbgError
from graphdbg.session.api import observer_for
from graphdbg.session.base import BaseObserver
from graphdbg.session.guard import NumericsError
from graphdbg.session.options import ON_FAULT, Options
from graphdbg.session.process.attachment import Attachment
from graphdbg.store.capping import DEFAULT_MAX_BYTES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARG...]"
    add = parser.add_argument
    add("--guard", action="store_true", help="run at full speed, and raise at a NaN")
    add("--on-fault", choices=ON_FAULT, help="guard, and at a fault raise, or warn and carry on")
    add("--spikes", action="store_true", help="guard, also against a leap of the loss")
    add("--prompt", action="store_true", help="with --guard, open the prompt at a fault")
    add("--trace", action="store_true", help="with --guard, trace every PyTorch step as it runs")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="with --guard, exempt this node, variable, scope or pattern; may be repeated",
    )
    add(
        "--watch",
        action="append",
        default=[],
        metavar="REGEX",
        help="keep a history of the tensors that match; may be repeated",
    )
    add("--dump-root", metavar="DIR", help="where to keep the captured runs")
    add("--max-bytes", type=float, default=DEFAULT_MAX_BYTES, metavar="N", help="the dump's cap")
    add("--thread-name-filter", metavar="REGEX", help="watch only the threads whose names match")
    add_prompt_arguments(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or ()), *arguments.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise GraphdbgError("Name the script to run, as in: graphdbg run train.py")
    if arguments.module is None and not os.path.exists(words[0]):
        raise GraphdbgError(f"There is no script {words[0]}.")
    # It stays until exit, for the script's threads.
    attachment = Attachment(_observer_of(arguments))
    sys.argv = words
    try:
        try:
            _run_script(words[0]) if arguments.module is None else _run_module(words[0])
        except SystemExit as ending:
            attachment.settle(has_failed=bool(ending.code))
            raise
        attachment.settle(has_failed=False)
    except (Exception, KeyboardInterrupt) as error:
        _report_as_python_does(error)
        attachment.settle(has_failed=True)
        if isinstance(error, KeyboardInterrupt):
            # Python must see it, to run the exit handlers and then die of the signal.
            sys.excepthook = lambda *_: None
            raise
        return 1
    return 0


def _observer_of(arguments: argparse.Namespace) -> BaseObserver:
    shared = {each.name for each in fields(Options)} & vars(arguments).keys()
    given = {name: getattr(arguments, name) for name in shared}
    given["guard"] = arguments.guard or arguments.on_fault is not None
    given["on_fault"] = arguments.on_fault or "raise"
    try:
        options = Options(**given, from_shell=True)
    except ValueError as error:
        raise GraphdbgError(str(error)) from None
    if options.guard and options.ui != "auto" and not options.prompts_at_a_fault:
        raise GraphdbgError("--ui chooses a prompt's front end. Add --prompt, or leave it out.")
    return observer_for(options)


def _first_on_path(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_module(name: str) -> None:
    _first_on_path(os.getcwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(name: str) -> None:
    if os.path.isdir(name) or name.endswith((".zip", ".pyz", ".pyc")):
        runpy.run_path(name, run_name="__main__")
        return
    # Not runpy, which would undo __main__ before exit handlers and threads are done with it.
    path = os.path.abspath(name)
    _first_on_path(os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _report_as_python_does(error: BaseException) -> None:
    if isinstance(error, NumericsError | KeyboardInterrupt):  # graphdbg's frames say nothing
        drop_own_frames(error)
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
