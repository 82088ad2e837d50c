"""The kernels that gather, scatter and reduce rows."""
