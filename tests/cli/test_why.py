import json

import graphdbg
from graphdbg.cli.main import main


def answer(capsys, root):
    assert main(["why", str(root), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=int)


def test_json_names_the_first_of_the_faulty_runs(mini, tmp_path, capsys):
    x = mini.placeholder(mini.float32, name="x")
    y, session = mini.sqrt(x) + 1, graphdbg.record(mini.Session(), tmp_path)
    for value in (1, -2, -3, -4):
        session.run(y, {x: [1, value]})
    found = answer(capsys, tmp_path)
    assert (found["run"], found["path"]) == (2, ["Sqrt", "add"])
    assert (found["origin"]["op_type"], found["origin"]["file"]) == ("Sqrt", __file__)
    assert {"tensor": "x:0", "index": [1], "value": -2}.items() <= found["inputs"][0].items()
    assert answer(capsys, max(tmp_path.glob("run_*")))["run"] == 4


def test_with_no_symptom_the_origin_is_null(mini, tmp_path, capsys):
    y = mini.exp(mini.log(mini.constant(0.0)))
    graphdbg.record(mini.Session(), tmp_path).run(y)
    found = answer(capsys, tmp_path)
    assert (found["origin"], found["harmless"]) == (None, ["Log:0"])
