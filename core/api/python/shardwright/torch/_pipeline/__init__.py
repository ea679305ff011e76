"""Steps by micro-batches, stages, and recomputation."""
