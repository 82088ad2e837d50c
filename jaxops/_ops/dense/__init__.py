"""The dense contraction of two arrays."""
