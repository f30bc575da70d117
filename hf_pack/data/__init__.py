"""Users' files and records, turned into checked examples."""
