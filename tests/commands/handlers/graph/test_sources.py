import graphdbg
from tests.support import ask, console_on, python, rows, script


def after(text, source_line, count):
    lines = rows(text)
    start = next(k for k, line in enumerate(lines) if line.endswith(source_line))
    return lines[start + 1 : start + 1 + count]


def test_the_users_files_come_first_with_their_counts(run):
    assert rows(ask(run, "ls -n net/M"))[1].startswith("1 1 1 ")
    assert rows(ask(run, "ls"))[1].endswith("commands/conftest.py")
    assert len(rows(ask(run, "ls -p .*conftest"))) == 2


def test_nodes_or_tensors_under_their_line(run):
    line = "loss = mini.reduce_mean(mini.log(score))"
    assert after(ask(run, "ps conftest.py"), line, 1) == ["loss/Log 1 nan"]
    assert after(ask(run, "ps -t -m 1 commands/conftest.py"), line, 2) == [
        "loss/Log:0 1 nan",
        "and 2 more",
    ]


def test_a_nodes_line_links_to_its_place_in_the_file(run):
    console = console_on(run)
    link = next(s.link for line in console.execute("ni net/add") for s in line if ".py:" in s.text)
    page = console.follow(link)
    assert "score = mini.matmul" in "".join(span.text for span in page.lines[page.start])


def test_a_dump_shows_source_that_is_gone(tmp_path):
    source = "import sys, graphdbg, graphdbg.mini as tf\n"
    source += "graphdbg.record(tf.Session(), sys.argv[1]).run(tf.constant(1))  # as it was\n"
    python(path := script(tmp_path, source), tmp_path / "dump")
    path.unlink()
    assert "# as it was" in ask(graphdbg.open_dump(tmp_path / "dump").latest, "ps program.py")


def test_an_unknown_file(run):
    assert "Did you mean conftest.py" in ask(run, "ps contest.py")
