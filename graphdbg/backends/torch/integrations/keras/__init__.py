"""Keras 3 on its PyTorch back end. Nothing here imports Keras."""
