"""What a run learns: which records it reads, and its loss over `States`."""
