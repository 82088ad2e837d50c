"""Measure the backends on the user's own GPU."""
