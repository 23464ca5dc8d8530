"""The cheap look at a healthy call: what to look at, and when."""
