"""The primitives: their specs, rules and stride layouts."""
