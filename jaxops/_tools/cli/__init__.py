"""The command line, `python -m jaxops`."""
