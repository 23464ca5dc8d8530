"""Curves, histograms and heat maps, drawn with characters."""
