import pytest


@pytest.fixture
def drive(mini):
    """drive(make_stand_in, values) feeds each value to log(x), and returns the results."""
    x = mini.placeholder(mini.float32, [], name="x")
    y = mini.log(x, name="log")

    def run_each(around, values):
        with around(mini.Session()) as session:
            return [float(session.run(y, {x: value})) for value in values]

    return run_each
