"""From a NaN to its origin, in four stages: `symptoms/`, `blame/`, `causes/` and `because/`.

`diagnosis.py` runs the first two, which is all that the guard needs to judge a run. `report.py`
adds the other two, for the user.
"""
