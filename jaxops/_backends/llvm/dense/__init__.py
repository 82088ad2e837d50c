"""Contractions on the CPU: a plan of blocks and tiles, and the kernel that is generated from it."""
