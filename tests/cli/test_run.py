import pytest

from tests.support import python, script, shell

REPORTER = """
    import atexit, pickle, sys
    class Mine: pass
    atexit.register(lambda: print(len(pickle.dumps(Mine())) > 0))
    print(__name__, __file__, sys.argv, sys.path[0], "tensorflow" in sys.modules)
    {ending}
"""
HUNT = """
    import {module} as tf
    tf.disable_eager_execution()
    x = tf.placeholder(tf.float32)
    y = tf.log(x)
    with tf.Session() as session:
        assert type(session) is tf.Session
        for value in (2, 1, -1):
            print(y.eval({{x: value}}))
"""


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "1 / 0", "sys.exit('bye')"])
def test_a_script_runs_as_under_python(tmp_path, ending):
    script(tmp_path, REPORTER.format(ending=ending))
    arguments = ["program.py", "--guard", "-c", "a b"]
    bare, ours = python(*arguments, cwd=tmp_path), shell("run", *arguments, cwd=tmp_path)
    assert (ours.returncode, ours.stdout) == (bare.returncode, bare.stdout)
    assert ours.stderr == bare.stderr or "ran no session" in ours.stderr
    assert ("ran no session" in ours.stderr) == (ending == "pass")


def test_a_module_runs_as_under_python(tmp_path):
    script(tmp_path, "import sys; print(__name__, sys.argv, sys.path[0])")
    arguments = ["-m", "program", "-x", "--guard"]
    assert shell("run", *arguments, cwd=tmp_path).stdout == python(*arguments, cwd=tmp_path).stdout


@pytest.mark.parametrize("module", ["graphdbg.mini", "tensorflow.compat.v1"])
def test_an_unedited_script_is_debugged_or_guarded(tmp_path, module):
    path = script(tmp_path, HUNT.format(module=module))
    debugged = shell("run", path, typed="run -f has_inf_or_nan\n")
    assert debugged.returncode == 0 and "filter hit: run #3" in debugged.stdout
    guarded = shell("run", "--guard", "--dump-root", tmp_path / "dump", path)
    assert guarded.returncode == 1 and "program.py:5   y = tf.log(x)" in guarded.stderr
    assert 'program.py", line' in guarded.stderr and "guard.py" not in guarded.stderr
    assert "log of a negative number" in shell("why", tmp_path / "dump").stdout


def test_a_missing_script():
    assert "There is no script absent.py" in shell("run", "absent.py").stderr
