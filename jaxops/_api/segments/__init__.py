"""Reductions over rows that share an id."""
