"""Says what went wrong at an origin, and what to try."""
