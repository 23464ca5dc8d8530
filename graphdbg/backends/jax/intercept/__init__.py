"""Hears the program's calls, and makes each under an observer.

A stand-in (`stand_ins.py`) or the patches for the whole process (`patches.py`) pass a call to
`functions.py`. That makes a `JittedCall`, or an `EagerCall` whose ops go into an `EquationLog`.
"""
