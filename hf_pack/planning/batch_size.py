"""How large a batch is where the user leaves that to us. It follows from the lengths, never from the hardware."""

from math import ceil

import numpy as np

ENOUGH_UPDATES = 4000  # docs/benchmarks.md has the measurements behind this
MOST_UPDATE_TOKENS = 2**16  # fills eight cards
FENCE = 1.5  # Tukey's, in interquartile ranges of the lengths' logarithms


def row_length(lengths: np.ndarray, rows: int) -> int:
    """For batches of so many `rows`: the longest example that is no outlier. Longer ones take several rows' room.

    Of 1,220 examples of 20 tokens and one of 600, that is 20. It is raised until a row holds one example on average,
    here to 21, so that there are no more batches than without packing.
    """
    low, high = np.percentile(np.maximum(lengths, 1), [25, 75], method="lower")
    row = max(1, int(lengths[lengths <= high * (high / low) ** FENCE].max()))
    while (mean := ceil(np.minimum(lengths, row * rows).mean())) > row:
        row = mean
    return row


def examples_per_update(lengths: np.ndarray, least: int, epochs: float, max_steps: int) -> int:
    """`least`, doubled for as long as the epochs still make enough updates, and `max_steps` of them."""
    by_updates = len(lengths) * epochs / max(ENOUGH_UPDATES, max_steps)
    by_tokens = MOST_UPDATE_TOKENS / max(1.0, float(lengths.mean()))
    examples = least
    while 2 * examples <= min(by_updates, by_tokens, len(lengths)):
        examples *= 2
    return examples
