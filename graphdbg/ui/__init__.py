"""Thin front ends. Each shows a console's pages, and a toolkit is imported only when it opens."""
