"""The adapter for TensorFlow's graph sessions. docs/architecture.md explains how it captures."""
