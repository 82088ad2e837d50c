"""Descriptions of work as plain data, with no JAX transformation."""
