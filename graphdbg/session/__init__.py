"""`wrap` and `record`: when to capture, and when to stop."""
