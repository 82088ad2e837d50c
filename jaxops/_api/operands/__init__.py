"""What may stand in an einsum in place of an array."""
