"""Every column is used, known to be harmless, or named in an error.

A column that a record's shape does not read is harmless if it holds no more than numbers, labels or identifiers, if its
name says that it is about the record, or if it only repeats what is read.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from hf_pack.data.chat.messages import BAD
from hf_pack.data.parse import Record
from hf_pack.data.shapes import BESIDE_TURNS, CONTEXT, MESSAGES, REASONING, Columns, normal_name

PROSE_WORDS = 6  # a shorter value may be a label
SOURCE_WORDS = 12  # a shorter `source` is a provenance
NEW_WORDS = 0.1  # the share that a repetition may have
# However short, these are part of the example. The first are so even where the user has named the columns to read.
_OF_ANY_PROMPT = {*CONTEXT, *REASONING, *BESIDE_TURNS["system"], *BESIDE_TURNS["tools"], "history"}
_OF_AN_EXAMPLE = re.compile(
    r"(.*_)?(context|passage|paragraph|document|article|background|evidence|knowledge|fact|schema|table|choice|option"
    r"|hint|instruction|question|prompt|query|input|text|sentence|content|response|completion|output|reasoning)s?"
)
_AN_OPTION = re.compile(r"[a-e]|(option|op|choice|ending)_?[a-e0-9]|choices|options")  # which may be a number
_A_WHOLE_EXAMPLE = re.compile(rf"(.*_)?(text|prompt|formatted|{'|'.join(MESSAGES)})")
_ABOUT_A_RECORD = re.compile(
    r"meta.*|original_question|label_text"
    r"|(.*_)?(id|url|title|name|category|topic|tags|keywords|author|licen[cs]e|date|metadata|ref|parse|spans)"
)
_FEEDBACK = ("label", "kto_tag")
_A_VERDICT = re.compile(
    r"labels?|kto_tag|weight|verdict|rating|feedback|(is_)?(correct(ness)?|desirable|good|accepted|chosen|preferred)"
)
_SWITCHES = {"true", "false", "on", "off", "yes", "no", "none", "null", "low", "medium", "high", "0", "1"}
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|\w+")  # some scripts have no spaces
_SPACED_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")


@dataclass(frozen=True)
class Unread:
    """The columns that a dataset's records are checked for."""

    least_words: tuple[tuple[str, int], ...] = ()  # from how many on a column's text counts
    verdicts: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Iterable[str], named: Columns, teaches_replies: bool) -> "Unread":
        """`names` are not read. A user who has `named` the columns has passed over the others."""
        unused = set(map(normal_name, named.unused))
        spare = {name: normal for name in names if (normal := normal_name(name)) not in unused}
        has_chosen = named.text or named.prompt or named.completion or named.messages
        least_words = []
        for name, normal in spare.items():
            if normal in _OF_ANY_PROMPT and not named.text:
                least_words.append((name, 1))
            elif not (has_chosen or _ABOUT_A_RECORD.fullmatch(normal)):
                is_part = _OF_AN_EXAMPLE.fullmatch(normal) or _AN_OPTION.fullmatch(normal)
                least_words.append((name, 1 if is_part else SOURCE_WORDS if normal.endswith("source") else PROSE_WORDS))
        verdicts = [name for name, normal in spare.items() if _A_VERDICT.fullmatch(normal) and teaches_replies]
        return cls(tuple(least_words), tuple(verdicts))

    def check(self, record: Record, columns: Columns) -> None:
        for name in self.verdicts:
            verdict, is_feedback = str(record.get(name)).strip("[] ").lower(), normal_name(name) in _FEEDBACK
            if (verdict in BAD or (is_feedback and verdict == "true")) and verdict != _answer(record, columns):
                raise ValueError(_of_a_verdict(name, record[name]))
        spare = {name: _spare_texts(name, record.get(name)) for name, _ in self.least_words}
        if filled := [name for name, least in self.least_words if any(_words(text) >= least for text in spare[name])]:
            read = [text for column in columns.names() for text in _texts(record.get(column))]
            if lost := [name for name in filled if not _repeats(name, " ".join(spare[name]), read)]:
                raise ValueError(_of_texts(lost, spare[lost[0]][0], columns))


def is_a_switch(text: str) -> bool:
    return text.strip().lower() in _SWITCHES


def _spare_texts(name: str, value: Any) -> list[str]:
    if value not in (None, "", []) and _AN_OPTION.fullmatch(normal_name(name)):
        return [str(value)]
    return [text for text in _texts(value) if not is_a_switch(text)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip() not in ("", "[]", "{}"):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([item for key, item in value.items() if key not in ("role", "from", "type")])
    elif isinstance(value, list | tuple):
        yield from chain.from_iterable(map(_texts, value))


def _words(text: str) -> int:
    return len(_SPACED_WORD.findall(text.lstrip()[:1000]))


def _repeats(name: str, text: str, read: list[str]) -> bool:
    """It is a part of what is read, or all of that in a template's frame."""
    words, known = set(_WORD.findall(text.casefold())), set(_WORD.findall(" ".join(read).casefold()))
    is_framed = (
        len(read) > 1
        and bool(_A_WHOLE_EXAMPLE.fullmatch(normal_name(name)))
        and all(part.strip() in text for part in read)
    )
    return is_framed or len(words - known) <= NEW_WORDS * len(words)


def _answer(record: Record, columns: Columns) -> str:
    return str(record.get(columns.completion or "")).strip().lower()


def _of_a_verdict(name: str, value: Any) -> str:
    if normal_name(name) == "weight":
        return f"its {name!r} is {value}, but it would be trained on like the rest. Set weight_column={name!r}."
    return (
        f"its {name!r} is {value}, which is unpaired feedback, as for KTO. Training on all records would teach the bad "
        f"replies too. Keep the good ones and remove the column; or, if it is no verdict, set "
        f"unused_columns=[{name!r}]."
    )


def _of_texts(names: list[str], text: str, columns: Columns) -> str:
    prompt = ",".join(filter(None, (*names, columns.lead, columns.prompt, columns.context)))
    if columns.prompt:
        use = f"If it belongs to the prompt, set prompt_column={prompt!r}"
    elif columns.messages or columns.chosen:
        use = "To train on it, write it into the turns"
    else:
        use = "To train on it, name it as a column to read, or join it to the text"
    others = f", and so {'does' if len(names) == 2 else 'do'} {', '.join(map(repr, names[1:]))}" if names[1:] else ""
    return (
        f"its {names[0]!r} holds text that would be left out ({text[:60]!r}){others}. {use}; to leave it out, set "
        f"unused_columns={names}, or pass --unused_columns {shlex.join(names)}."
    )
