"""`wrap`, `guard` and `record`: when to capture, and when to stop."""
