"""The parts that `PackingTrainer` connects."""
