"""Frozen configs that refuse unknown keys. Each part has its own; `run` puts them together."""
