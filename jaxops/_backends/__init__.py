"""One folder for each backend, which `_core.backend` loads by name."""
