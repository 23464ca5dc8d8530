"""The trace: every op as it ran, with the values that it saw. It serves replays and live steps."""
