"""Nests as straight-line code, with a channel to a lane: constant tables, and bodies with several results."""
