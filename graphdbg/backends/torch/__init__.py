"""The adapter for PyTorch, which watches ops as they run. docs/pytorch.md has its limits."""
