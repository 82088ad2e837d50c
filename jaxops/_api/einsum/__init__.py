"""The einsum front end: from an equation to a sequence of primitives."""
