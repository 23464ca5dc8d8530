"""What the adapter knows of the libraries on top of TensorFlow: Keras' layers and tf.data."""
