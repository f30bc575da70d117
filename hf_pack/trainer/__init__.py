"""PackingTrainer: the one class that overrides the stock Trainer, what it refuses, and what it saves."""
