import ast
import re
import shlex

import pytest

from docs import commands
from graphdbg.model.bulk import collector_paused
from tests.support import ROOT, python
from tests.transcripts import blocks, check, copy_examples, shows, transcripts

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def links(page):
    """Each as the file that it leads to, and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_command_reference_is_current():
    assert commands.PAGE.read_text("utf-8") == commands.manual(), "run python -m docs.commands"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(x.name, part) for x, part in links(page) if part and part not in anchors(x)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {README} <= {target for target, _ in links(README)}


def test_ci_runs_the_readmes_first_commands():
    lines = blocks(README, "sh")[0].splitlines()
    demo, tests = (shlex.split(line, comments=True) for line in lines)
    assert demo == ["pip", "install", ".", "&&", "graphdbg", "demo"]
    assert tests[:5] == ["pip", "install", "-e", ".[test]", "&&"]
    ci = (ROOT / ".ci/run").read_text("utf-8")
    assert ' -e ".[test]"\n' in ci and f'\n{shlex.join(tests[5:])} "$@"\n' in ci
    assert "graphdbg demo" in ci
    assert all('".[test,all]"' in text for text in (ci, prose(README)))


def test_the_readmes_hunt(tmp_path):
    guarded, _, hunt = transcripts(README)
    assert guarded.command.endswith("train.py")  # test_docs_torch.py runs this one
    check(hunt, tmp_path)


def test_the_tutorial(tmp_path):
    folder = copy_examples(tmp_path)
    *hunt, _, _, mended = transcripts(TUTORIAL)  # the next test has the two that need TensorFlow
    for transcript in hunt:
        check(transcript, folder, "graphdbg")

    command, _, line, asking, answer, _ = blocks(TUTORIAL, "text")[0].splitlines()
    typed = asking.removeprefix("(Pdb) ")
    done = python("-m", *command.split()[1:], typed=typed, cwd=folder, preload="graphdbg")
    assert f"{line}\n(Pdb) {answer}\n" in done.stdout

    script, (kept, added, old, new) = (
        folder / "tutorial.py",
        re.findall(r"^.(.*)", blocks(TUTORIAL, "diff")[0], re.M),
    )
    source = script.read_text("utf-8")
    assert kept in source and old in source
    script.write_text(source.replace(kept, f"{kept}\n{added}").replace(old, new), "utf-8")
    check(mended, folder, "graphdbg")


def test_the_tutorials_small_copy_on_tensorflow(tmp_path):
    import tensorflow  # noqa: F401  (the copy needs it)

    folder = copy_examples(tmp_path)
    *_, guarded, _, copying, running, _ = transcripts(TUTORIAL)
    check(guarded, folder, "graphdbg")
    check(copying, folder, "tensorflow")
    old, new = re.search(r"replace\s+`(.*?)`\s+with\s+`(.*?)`", prose(TUTORIAL)).groups()
    copy = folder / "repro/repro.py"
    copy.write_text(copy.read_text("utf-8").replace(old, new), "utf-8")
    done = python(copy, preload="tensorflow")
    assert done.returncode == 0 and shows(running.lines, done.stdout.splitlines())


@collector_paused()
def test_the_messages_on_the_page_of_symptoms_are_the_products():
    trees = (ast.parse(x.read_text("utf-8")) for x in ROOT.glob("graphdbg/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    strings = "\n".join(str(x.value) for x in nodes if isinstance(x, ast.Constant))
    quoted = re.findall(r'^\| "(.*?)" \|', prose(ROOT / "docs/symptoms.md"), re.M)
    assert quoted and [each for each in quoted if each not in strings] == []


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        (["a  0.36900", "...", "d ..."], ["a 0.36901", "b", "c", "d /x"], True),
        (["a 0.369"], ["a 0.4"], False),
        (["run #42"], ["run #43"], False),
        (["a", "c"], ["a", "b", "c"], False),
        (["a"], ["a", "b"], False),
        (["...", "b", "a"], ["a", "b"], False),
        (["t (ms)  NaN  Tensor", "0.128  2  x:0"], ["NaN  Tensor", "2  x:0"], True),
        (["t (ms)  NaN  Tensor", "0.128  2  x:0"], ["NaN  Tensor", "3  x:0"], False),
    ],
)
def test_a_screen_that_has_changed_is_noticed(shown, printed, expected):
    assert shows(shown, printed) == expected
