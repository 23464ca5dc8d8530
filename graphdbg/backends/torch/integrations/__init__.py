"""What the adapter knows of libraries on top of PyTorch: Trainer, Lightning and Keras."""
