"""What tokenising has to tell the user about a record. It is stored with the tokens, so a cached dataset keeps it."""

from collections import Counter
from collections.abc import Iterable
from enum import IntFlag, auto

COLUMN = "hf_pack_notes"


class Note(IntFlag):
    HIDDEN = auto()
    NO_STOP = auto()
    THINKING_OFF = auto()
    THINKING_ON = auto()
    KWARGS_UNREAD = auto()
    WHOLE_FLOATS = auto()
    REWRITTEN = auto()
    CALLS_IN_TURN = auto()
    SEPARATED = auto()
    IDENTICAL = auto()


_WHOLE = "Each is one sequence, as separate_turns=False or a scoring head asks"
_WARNINGS = {
    Note.HIDDEN: f"have reasoning, or text beside a call, that the chat template leaves out. {_WHOLE}",
    Note.NO_STOP: f"have a reply that the chat template does not end with a stop token. {_WHOLE}",
    Note.THINKING_OFF: (
        "have reasoning, which is trained, but chat_template_kwargs turn thinking off. Turn it on, also at inference"
    ),
    Note.KWARGS_UNREAD: "have chat_template_kwargs that the chat template never reads. Check their names",
    Note.IDENTICAL: "are pairs whose two sides are identical, so they teach no preference. Remove them",
    Note.WHOLE_FLOATS: (
        "have an argument such as 3.0, which Arrow also makes of a 3 if another call has a fraction there. To keep "
        "either as written, store the arguments as JSON strings, or read the JSON file with load_examples"
    ),
}
_REMARKS = {
    Note.REWRITTEN: "have roles, tools or calls that the template lacks, and those are written into the text",
    Note.CALLS_IN_TURN: "have parallel calls, which this template takes one after another",
    Note.SEPARATED: "have replies that each follow their own prompt, as the template changes earlier turns",
    Note.THINKING_ON: "have reasoning, so thinking is turned on for them and in the saved template",
}


def count_notes(values: Iterable[int]) -> Counter[Note]:
    counts: Counter[Note] = Counter()
    for value, times in Counter(values).items():
        counts.update(dict.fromkeys(Note(value), times))
    return counts


def warnings_of(counts: Counter[Note]) -> list[str]:
    return _worded(counts, _WARNINGS)


def remarks_of(counts: Counter[Note]) -> list[str]:
    """For the summary: nothing is lost, but inference has to do the same."""
    return _worded(counts, _REMARKS)


def _worded(counts: Counter[Note], words: dict[Note, str]) -> list[str]:
    return [f"{counts[note]:,} examples {text}" for note, text in words.items() if counts[note]]
