"""Joins of lists of entries, and the patterns of their results."""
