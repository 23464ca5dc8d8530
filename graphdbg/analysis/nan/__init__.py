"""From a NaN to its cause: the symptoms, the walk back, the judgement and the causes."""
