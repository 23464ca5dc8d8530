"""Hears the program's calls, finds its steps, and logs the calls that a replay would repeat."""
