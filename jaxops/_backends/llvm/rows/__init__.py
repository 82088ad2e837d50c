"""Gathers, scatters and one-hot contractions on the CPU: a source of rows feeds a sink."""
