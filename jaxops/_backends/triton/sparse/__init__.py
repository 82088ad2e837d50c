"""The kernels for contractions with indices: sums of products, and grouped matmuls."""
