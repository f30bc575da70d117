"""Which examples go together. Works on lengths and knows no model."""
