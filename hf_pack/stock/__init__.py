"""What scripts that were written for the stock Trainer say, and what they expect back."""
