"""Contractions in which index arrays choose the positions of some labels."""
