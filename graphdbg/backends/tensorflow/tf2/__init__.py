"""TensorFlow 2: calls of functions, eager steps, and Keras models."""
