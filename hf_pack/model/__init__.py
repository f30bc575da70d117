"""A stock model running a pack exactly."""
