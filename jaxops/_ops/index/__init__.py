"""The gather and scatter primitives."""
