"""Tensor functions that give what the stock layers give, in fewer passes over memory. They know no model."""
