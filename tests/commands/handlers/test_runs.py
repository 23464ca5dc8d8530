import graphdbg
from tests.support import console_on, rows


def test_listing_searching_and_choosing(mini, tmp_path):
    x = mini.placeholder(mini.float32, name="x")
    y, session = mini.log(x), graphdbg.record(mini.Session(), tmp_path)
    for value in (1, -1, 3, 0):
        session.run(y, {x: value})
    dump = graphdbg.open_dump(tmp_path)
    console = console_on(dump.latest, dump=dump)
    assert [row[:2] for row in rows(console.execute("runs").text())[2:]] == ["#1", "#2", "#3", "#4"]
    found = console.execute("runs -f has_inf_or_nan")
    assert "2 of 4 runs" in found.text() and "first Log:0" in found.text()
    console.follow(next(span.link for span in found.lines[0] if span.link))
    assert "-1.0" in console.execute("pt x").text() and "run #2" in console.title
    console.execute("runs 3")
    assert "3.0" in console.execute("pt x").text()
    assert "from #1 to #4" in console.execute("runs 9").text()
