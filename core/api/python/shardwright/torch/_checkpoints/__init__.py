"""Saving and loading a cut model, and filling one on the meta device."""
