"""GPflow, which hands a traced loss and its gradients to SciPy.

It asks for NumPy 1, so it is not in the extra. Install it with `pip install --no-deps gpflow
check_shapes deprecated dropstackframe lark multipledispatch tabulate`.
"""

from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
import gpflow, numpy as np, tensorflow as tf

class Exponential(gpflow.kernels.IsotropicStationary):
    def K_r2(self, squares):
        squares = tf.maximum(squares, tf.cast(0 if FAULTY else 1e-12, tf.float64))
        return self.variance * tf.exp(-tf.sqrt(squares))  # origin: gradient

x = np.linspace(0, 1, 8)[:, None]
model = gpflow.models.GPR((x, np.sin(6 * x)), Exponential())
options = {"maxiter": 5}
gpflow.optimizers.Scipy().minimize(model.training_loss, model.trainable_variables, options=options)
print(float(model.training_loss()))
"""


def test_a_regression():
    assert_silent(PROGRAM, preload="tensorflow")
    assert_blamed(PROGRAM, preload="tensorflow")
