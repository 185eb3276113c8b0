"""Recipes: the typed settings, and reading them from YAML."""
