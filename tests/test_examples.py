import re

import pytest

from tests.support import ROOT, python, rows, shell

HUNT = [
    "r -f has_inf_or_nan",
    "pt d_loss/Log:0 -a",
    "ni d_loss/Log:0",
    "pt Discrim/add_2",
    "ni -t Discrim/add_2",
    "exit",
]
ENGINES = [pytest.param([], id="tensorflow"), pytest.param(["--mini"], id="mini")]


def answers(arguments, commands):
    preload = "graphdbg" if {"--mini", "demo"} & {*arguments} else "tensorflow"
    done = python(*arguments, typed="".join(f"{each}\n" for each in commands), preload=preload)
    assert "Traceback (most" not in done.stderr
    return done.stdout.split("graphdbg> ")[1:]


def check_hunt(arguments):
    stop, log, node, score, traceback, _ = answers(arguments, HUNT)
    assert re.search(r"Tensor\n.* d_loss/Log:0\n", stop) and " nan" in log
    assert "[AddV2] Discrim/add_2:0 float32 (64, 1)" in rows(node)
    assert re.search(r"\] +-\d", score)
    assert re.search(r"> .*gan_\w+\.py:\d+ .*\n +score = tf.matmul\(hidden, w3\) \+ b3", traceback)


@pytest.mark.parametrize("flags", ENGINES)
def test_gan_hunt(flags):
    check_hunt([ROOT / "examples/gan_hunt.py", *flags])


def test_demo():
    check_hunt(["-m", "graphdbg", "demo"])


@pytest.mark.parametrize("flags", ENGINES)
def test_linear_fit(flags):
    commands = ["run", "pt w", "pt b", "run -t 100", "pt w", "pt b"]
    printed = "".join(answers([ROOT / "examples/linear_fit.py", *flags], commands))
    values = [float(each) for each in re.findall(r"\[\] +(\S+)", printed)]
    assert values == pytest.approx([0.5, 0, 3, 2], abs=1e-3)
    assert printed.endswith("w = 3.000, b = 2.000\n")


def test_trainer_hunt(tmp_path):
    """On a tiny model of the same kind, so that no download is needed."""
    import transformers

    letters = {chr(code): code - 33 for code in range(33, 300)}
    transformers.GPT2Tokenizer(letters, []).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    done = shell("run", "--guard", ROOT / "examples/trainer_hunt.py", tmp_path, preload="torch")
    assert done.returncode == 1 and re.search(r"step \d, micro-batch \d of 4", done.stderr)
    assert re.search(r"trainer_hunt.py:\d+ +return total / \(labels", done.stderr)


def test_keras_hunt():
    done = python(ROOT / "examples" / "keras_hunt.py", preload="tensorflow")
    assert done.returncode == 1 and "epoch 1, batch 4" in done.stderr
    assert "division by zero" in done.stderr and "estimate / price" in done.stderr


def test_jax_hunt():
    done = python(ROOT / "examples" / "jax_hunt.py", preload="jax")
    assert done.returncode == 1 and "in run #7 (step 7)" in done.stderr
    assert "in sample 20 of x" in done.stderr and "jnp.linalg.norm" in done.stderr


def test_diff_hunt():
    done = python(ROOT / "examples" / "diff_hunt.py", preload="torch")
    assert done.returncode == 1 and "A and B part in blocks.3\n" in done.stdout
    assert re.search(r"blocks.3 .* < here", done.stdout)
