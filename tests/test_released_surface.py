"""Names, arguments, flags and JSON keys that a release has offered must stay.

`fixtures/released-surface.json` lists them. At a release, add what is new with
`python -m tests.test_released_surface`, and never take anything out.
"""

import argparse
import contextlib
import inspect
import io
import json
import tempfile

import graphdbg
import graphdbg.mini as mini
from graphdbg.cli.main import build_parser, main
from graphdbg.commands.registry import COMMANDS
from tests.support import ROOT

PINNED = ROOT / "tests/fixtures/released-surface.json"
DOCUMENTED_MEMBERS = {
    "error": "report details dump_path",
    "stand-in": "add_tensor_filter increment_run_call_count run_call_count session close",
    "dump": "latest run runs",
    "run": "number fetches feeds error notes records tensor value node graph",
    "graph": "nodes",
    "record": "tensor_name node_name output_slot iteration dtype shape missing",
    "node": "name op_type inputs control_inputs device attrs stack location",
    "location": "file line function",
    "datum": "node_name output_slot tensor_name iteration op_type device_name watch_key timestamp "
    "dump_size_bytes get_tensor",
    "graphdbg.DebugDumpDir": "dumped_tensor_data size t0 core_metadata run_fetches_info "
    "run_feed_keys_info python_graph",
    "graphdbg.DebugTensorDatum": "node_name output_slot tensor_name debug_op watch_key device_name "
    "timestamp extended_timestamp file_path",
}


def parameters(label, function):
    """What a call may rely on: a parameter's name, its place, and that it may be left out."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for place, each in enumerate(found):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{label}({each.name} at {place})"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{label}({each.name}=)"
        if each.default is not each.empty:
            is_plain = isinstance(each.default, bool | int | float | str | None)
            yield f"{label}({each.name} defaults{f' to {each.default!r}' * is_plain})"


def members(label, owner, names):
    for name in names:
        member = getattr(owner, name)
        yield f"{label}.{name}"
        is_ours = str(getattr(member, "__module__", "")).startswith("graphdbg")
        if inspect.ismodule(member):
            offered = (each for each in dir(member) if is_offered(member, each))
            yield from members(f"{label}.{name}", member, offered)
        elif is_ours and callable(member):
            yield from parameters(f"{label}.{name}", member)
            if inspect.isclass(member):
                own = (each for each in vars(member) if not each.startswith("_"))
                yield from members(f"{label}.{name}", member, own)


def is_offered(module, name):
    member = getattr(module, name)
    if inspect.ismodule(member):
        return module is mini and name in ("errors", "nn", "summary", "train")
    home = getattr(member, "__module__", "")
    is_own = home == module.__name__ or (module is mini and not home.startswith("typing"))
    return not name.startswith("_") and (is_own or hasattr(member, "compute"))


def prompt_commands():
    for command in COMMANDS:
        for name in command.names.split():
            yield f"prompt {name}"
        for place, operand in enumerate(command.operands):
            yield f"prompt {command.name} {operand.name} at {place}"
        for flag in command.flags:
            for spelling in flag.spellings:
                yield f"prompt {command.name} {spelling}{' VALUE' * bool(flag.value)}"
            yield from (f"prompt {command.name} {flag.attribute} {each}" for each in flag.choices)


def shell_commands(label, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from shell_commands(f"{label} {name}", subparser)
        else:
            yield from (f"{label} {each}" for each in action.option_strings or [action.dest])


def keys(label, content):
    if isinstance(content, list):
        for item in content:
            yield from keys(f"{label}[]", item)
    elif isinstance(content, dict):
        for key, item in content.items():
            yield f"{label}.{key}"
            yield from keys(f"{label}.{key}", item)


def objects_of_a_hunt(root):
    data = []
    with mini.Graph().as_default():
        x = mini.placeholder(mini.float32)
        fetches = [mini.log(x, name="log")]
        fetches.append(mini.sqrt(x))  # on a line of its own, or the two would be one fault
        wrapped = graphdbg.wrap(mini.Session(), commands=["run -f mine -t 1"])
        wrapped.add_tensor_filter("mine", lambda datum, value: data.append(datum))
        wrapped.run(fetches, {x: 1})
        try:
            graphdbg.guard(mini.Session(), dump_root=root).run(fetches, {x: -1})
        except graphdbg.NumericsError as raised:
            error = raised
    dump = graphdbg.open_dump(root)
    run = dump.latest
    node = run.node("log")
    found = [error, wrapped, dump, run, run.graph, run.records[0], node, node.location, data[0]]
    found.append(graphdbg.DebugDumpDir(root))
    found.append(graphdbg.DebugTensorDatum(root, "_tfdbg_device_,job_a/x_0_DebugIdentity_1"))
    return dict(zip(DOCUMENTED_MEMBERS, found, strict=True))


def surface():
    found = [*members("graphdbg", graphdbg, dir(graphdbg))]
    found += members("mini", mini, [name for name in dir(mini) if is_offered(mini, name)])
    found += [*prompt_commands(), *shell_commands("shell graphdbg", build_parser())]
    with tempfile.TemporaryDirectory() as root:
        with contextlib.redirect_stdout(io.StringIO()):
            objects = objects_of_a_hunt(root)
        for label, names in DOCUMENTED_MEMBERS.items():
            found += members(label, objects[label], names.split())
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["why", root, "--json"])
    found += keys("why --json", json.loads(output.getvalue()))
    return {*found, *keys("details", objects["error"].details)}


def test_all_that_was_released_is_still_there():
    assert sorted(set(json.loads(PINNED.read_text())) - surface()) == []


if __name__ == "__main__":
    earlier = json.loads(PINNED.read_text()) if PINNED.exists() else []
    PINNED.write_text(json.dumps(sorted({*earlier, *surface()}), indent=0) + "\n")
