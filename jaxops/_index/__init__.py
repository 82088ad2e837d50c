"""Gather and scatter, and every spelling of them."""
