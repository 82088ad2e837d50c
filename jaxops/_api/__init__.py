"""The public functions: they check their arguments and reduce them to specs."""
