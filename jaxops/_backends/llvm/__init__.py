"""CPU kernels, generated with llvmlite."""
