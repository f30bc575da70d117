"""Examples, packs and options: what every other part speaks of."""
