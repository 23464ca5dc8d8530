from tests.support import ask, rows


def test_a_tensors_name_gives_its_node_inputs_and_recipients(run):
    text = rows(ask(run, "ni loss/Log:0"))
    assert {"Op Log", "[AddV2] net/add:0 float32 (2, 1)", "[Mean] loss/Mean"} <= set(text)


def test_the_traceback_marks_the_users_line_and_folds_the_rest(run):
    text = rows(ask(run, "ni -t net/add"))
    marked = next(k for k, row in enumerate(text) if row.startswith("> "))
    assert text[marked + 1] == "score = mini.matmul(x, w) + 0.5"
    assert text[marked + 2].endswith(("framework frames", "framework frame"))
    assert "pluggy" not in "".join(text) and "pluggy" in ask(run, "ni -T net/add")


def test_attributes_and_dumps(run):
    text = ask(run, "ni -a -d net/MatMul")
    assert "transpose_a" in text and rows(text)[-1].endswith("MatMul net/MatMul:0")
