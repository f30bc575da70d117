"""`enable_packing`: a model that takes and returns ordinary padded batches, and computes them packed."""
