"""Sums of products in which each entry has a few terms along short labels, as a finite element has."""
