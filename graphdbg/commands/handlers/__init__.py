"""The commands themselves, a few related ones in each module."""
