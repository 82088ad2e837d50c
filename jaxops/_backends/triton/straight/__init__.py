"""Nests as straight-line code, with a channel to a lane: constant tables, several results, functions."""
