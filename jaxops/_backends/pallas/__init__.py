"""The pallas backend."""
