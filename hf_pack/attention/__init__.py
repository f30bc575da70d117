"""Attention within the sequences of a row, as functions of tensors and boundaries."""
