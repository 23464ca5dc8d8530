"""The cheap look at a healthy call: small compiled functions that run beside the program's own.

`screening.py` chooses the tensors to look at, `probes.py` compiles the checks, and `inspection.py`
starts them for one call and reads them.
"""
