"""Per-example results, offloaded logits and streaming metrics."""
