"""Hears the program's calls, makes each of them once, and keeps what a replay would need.

`session/` serves `Session.run`. For TensorFlow 2, `patches.py` reports to `step_finder.py`, which
hands a traced function's call to `function/` and a stretch of eager ops to `eager/`.
"""
