"""`accelerate`: find the gathers, scatters and contractions of a jaxpr that gain from jaxops."""
