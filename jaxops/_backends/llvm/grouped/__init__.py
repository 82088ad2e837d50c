"""Kernels for rows that share matrices, such as experts and edge types."""
