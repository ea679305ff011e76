"""Latent attention, and sparse attention with an indexer."""

from recipe import Recipe

RECIPES = {}
