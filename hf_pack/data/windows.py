"""A question with a long context as several windows, as is the practice in extractive question answering.

[CLS] question [SEP] a b c d e f g [SEP]   ->   [CLS] question [SEP] a b c d [SEP]
                                                [CLS] question [SEP] c d e f [SEP]
                                                [CLS] question [SEP] e f g [SEP]
"""

from dataclasses import replace

import numpy as np

from hf_pack.core.example import END, IGNORE, START, TokenSequence

OVERLAP = 128  # tokens, or half of a window's context if that is less


def answer_windows(sequence: TokenSequence, limit: int, frame_ids: tuple[int, ...]) -> list[np.ndarray]:
    """The positions of each. None if the context cannot be found, or if the question leaves the answer no room."""
    start, end = _context_start(sequence, frame_ids), len(sequence) - 1
    answer = np.flatnonzero(sequence.target_labels[start:] > 0) + start
    if not start or (room := limit - start - 1) < max(2, np.ptp(answer) + 1 if len(answer) else 0):
        return []
    overlap = min(OVERLAP, room // 2)
    firsts = list(range(start, end - overlap, room - overlap))
    if len(answer) and not any(first <= answer[0] and answer[-1] < first + room for first in firsts):
        firsts = sorted([*firsts, int(answer[0])])
    return [np.r_[:start, first : min(first + room, end), end] for first in firsts]


def with_its_answer(window: TokenSequence, whole: TokenSequence) -> TokenSequence:
    """A window without all of the answer points at its first token, as a question without an answer does."""
    if not whole.targets or window.targets == whole.targets:
        return window
    return replace(window, labels=np.r_[START + END, np.full(len(window) - 1, IGNORE)])


def _context_start(sequence: TokenSequence, frame_ids: tuple[int, ...]) -> int:
    if sequence.token_type_ids is not None and sequence.token_type_ids.any():
        return int(np.argmax(sequence.token_type_ids != 0))
    is_frame = np.isin(sequence.input_ids, frame_ids)
    after_a_separator = np.flatnonzero(is_frame[1:-1] & ~is_frame[2:]) + 2
    return int(after_a_separator[0]) if len(after_a_separator) else 0
