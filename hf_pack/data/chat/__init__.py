"""Conversations as text, and where in that text the model has to produce it."""
