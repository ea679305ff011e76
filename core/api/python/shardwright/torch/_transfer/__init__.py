"""Moves live weights from one layout to another, shard to shard."""
