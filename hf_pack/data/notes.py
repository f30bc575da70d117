"""What tokenising has to tell the user about a record. It is stored with the tokens, so a cached dataset keeps it."""

from collections import Counter
from collections.abc import Iterable
from enum import IntFlag, auto

COLUMN = "hf_pack_notes"


class Note(IntFlag):
    REASONING_HIDDEN = auto()
    TEXT_HIDDEN = auto()
    LEFT_OUT = auto()
    NO_STOP = auto()
    THINKING_OFF = auto()
    FORM_REFUSED = auto()
    FLAG_IGNORED = auto()
    KWARGS_UNREAD = auto()
    WHOLE_FLOATS = auto()
    FLAG_OVERRULED = auto()
    HISTORY_UNREAD = auto()
    NEEDS_TEMPLATE = auto()
    VERDICT = auto()
    REWRITTEN = auto()
    CALLS_IN_TURN = auto()
    CORRECTED = auto()  # release 0.1.0 may have made other tokens or targets of it
    IDENTICAL = auto()


_SEPARATE = "Set separate_turns=True to train on it"
_WARNINGS = {
    Note.REASONING_HIDDEN: f"have reasoning that the chat template leaves out. {_SEPARATE}",
    Note.TEXT_HIDDEN: f"have text beside a tool call, or in a reply, that the chat template leaves out. {_SEPARATE}",
    Note.LEFT_OUT: "have a message or a tool call that the chat template leaves out. Use another chat_template",
    Note.NO_STOP: (
        "have a reply that the chat template does not end with a stop token. Set separate_turns=True to end each "
        "reply with one"
    ),
    Note.THINKING_OFF: (
        "have reasoning, but the generation prompt turns thinking off. Turn it on in chat_template_kwargs, as with "
        "{'enable_thinking': True}, here and at inference"
    ),
    Note.FORM_REFUSED: (
        "have tools, calls or results that the chat template cannot render in its own form, so they are written in "
        "<tools>, <tool_call> and <tool_response> tags. Check that each result follows its call"
    ),
    Note.FLAG_IGNORED: (
        "ask for a loss on a turn that is not the assistant's, which gets none. Set completion_only_loss=False to "
        "train on all turns"
    ),
    Note.KWARGS_UNREAD: "have chat_template_kwargs that the chat template never reads. Check their names",
    Note.FLAG_OVERRULED: "have a reply that is flagged as no target, but completion_only_loss=False trains on it",
    Note.HISTORY_UNREAD: "have a history that is no list of rounds, and it is not used. Put it in the prompt",
    Note.NEEDS_TEMPLATE: "have tools or chat_template_kwargs, but no chat template is applied. Set pair_format='chat'",
    Note.VERDICT: "have a label of 0, and are trained on like the rest. If that marks a bad reply, remove them",
    Note.IDENTICAL: "are pairs whose two sides are identical, so they teach no preference. Remove them",
    Note.WHOLE_FLOATS: (
        "have an argument such as 3.0, which Arrow also makes of a 3 if another call has a fraction there. To keep "
        "either as written, store the arguments as JSON strings, or read the JSON file with load_examples"
    ),
}
_REMARKS = {
    Note.REWRITTEN: "have roles, tools or calls that the template lacks, and those are written into the text",
    Note.CALLS_IN_TURN: "have parallel calls, which this template takes one after another",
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
