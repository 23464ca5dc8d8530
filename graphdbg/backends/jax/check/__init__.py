"""The cheap look at a healthy call: small compiled functions that run beside the program's own.

`probes.py` looks at the results that `screening.py` has chosen. `lookouts.py` looks at the
`hiding_places.py` inside the step, unless `witnesses.py` rules them out. `inspection.py` says what
the findings mean.
"""
