"""Elementwise functions of `Numbers`, with the meaning that jax.lax gives them. None imports llvmlite.

They use only instructions that every CPU has, and are accurate whether or not `fused` rounds once.
As in XLA, a subnormal argument or result may count as zero.
"""
