"""What a record holds, by the names of its columns.

Every column is used, known to be harmless, or named in an error. One that a record's shape does not read is harmless if
it holds no more than numbers, labels or identifiers, if its name says that it is about the record, or if it only
repeats what is read.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from hf_pack.data.chat.messages import BAD

TEXT = ("text", "content", "sentence", "sequence", "document", "body")
# Of several that could be the prompt, the earliest group has it.
_PROMPTS = (
    ("instruction",),
    ("prompt", "question", "query", "problem"),
    ("input", "article", "document"),
    ("source", "src"),
)
PROMPT = sum(_PROMPTS, ())
COMPLETION = ("completion", "response", "answer", "output", "target", "tgt", "solution", "summary")
CONTEXT = ("input", "context")  # Alpaca's and Dolly's second half of an instruction
REASONING = ("reasoning", "reasoning_content", "thinking", "thought", "cot", "complex_cot", "chain_of_thought")
MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog")
PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
    ("src", "mt"),
)
LABEL = ("label", "labels", "category", "class", "intent", "score", "target")
SIDES = {
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_completion"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_completion"),
}
IMAGE_PATHS = ("image_path", "image_paths", "image_file")
IMAGES = ("image", "images", "img", *IMAGE_PATHS)
WORDS = ("tokens", "words")
TAGS = ("tags", "ner_tags", "ner", "labels", "label")
BESIDE_TURNS = {
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "template_kwargs": ("chat_template_kwargs",),
}
KNOWN = tuple(
    dict.fromkeys(
        [
            *TEXT,
            *PROMPT,
            *COMPLETION,
            *CONTEXT,
            *REASONING,
            *MESSAGES,
            *IMAGES,
            *sum(BESIDE_TURNS.values(), ()),
            "video",
            "videos",
            "audio",
            "audios",
        ]
    )
)
_HEADER = " If these are a table's first values, give it a header row."
TEXT_COLUMNS = frozenset(
    {*TEXT, *PROMPT, *COMPLETION, *CONTEXT, *sum(PAIRS, ()), "ref", *BESIDE_TURNS["system"], *sum(SIDES.values(), ())}
    - {"target"}
)
_SPLIT_WORDS = {
    "train": re.compile("train(ing|set)?"),
    "validation": re.compile("(validation|valid|val|dev)(set)?"),
    "test": re.compile("test(ing|set|a|b)?|eval(uation)?"),
}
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
class Columns:
    """Which column plays which part. Users name some; the schema fills in the rest."""

    text: str | None = None  # for a custom module: one or several, joined by commas
    text_pair: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    label: str | None = None
    lead: str | None = None  # one or several whose texts come before the prompt's
    context: str | None = None  # and after it
    reasoning: str | None = None
    system: str | None = None
    tools: str | None = None
    history: str | None = None
    template_kwargs: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    images: str | None = None  # one or several
    group: tuple[tuple[str, str], ...] = ()  # the name and the column of each sequence that an objective asks for
    unused: tuple[str, ...] = ()  # which the user has said to leave out

    def names(self) -> list[str]:
        named = [name for value in vars(self).values() if isinstance(value, str) for name in value.split(",") if name]
        return named + [column for _, column in self.group]

    def among(self, names: Iterable[str]) -> "Columns":
        """Without the names that a dataset lacks, which are meant for another."""
        present = set(map(normal_name, names))
        given = {part: value for part, value in vars(self).items() if isinstance(value, str)}
        cleared = {part for part, value in given.items() if not present >= set(map(normal_name, value.split(",")))}
        cleared |= {"prompt", "completion"} if cleared & {"prompt", "completion"} else set()
        return replace(self, **dict.fromkeys(cleared))  # type: ignore[arg-type]

    def values(self, record: Mapping[str, object]) -> list[object]:
        return [record.get(name) for name in self.names()]


class ColumnMatcher:
    """A record's columns, beside those that the user has named."""

    def __init__(self, columns: list[str], named: Columns) -> None:
        unused = set(map(normal_name, named.unused))
        self.columns, self.named = [column for column in columns if normal_name(column) not in unused], named
        self.by_name = {normal_name(column): column for column in self.columns}

    def beside_turns(self) -> dict[str, Any]:
        """The optional columns of a conversation or a pair."""
        return {part: self.spare(names) for part, names in BESIDE_TURNS.items()}

    def spare(self, synonyms: Iterable[str]) -> str | None:
        """The first that is there, and that the user has not named as something else."""
        taken = set(map(normal_name, self.named.names()))
        return next((self.by_name[name] for name in synonyms if name in self.by_name and name not in taken), None)

    def prompt(self, completion: str | None = None, never: Iterable[str] = ()) -> dict[str, Any]:
        """The columns that make the prompt. Those that the user has named do so in that order."""
        answer = normal_name(completion or "")
        groups = ([name for name in group if name != answer and name not in never] for group in _PROMPTS)
        *lead, prompt = (self.one("prompt", next(filter(self.has, groups), ())) or "").split(",")
        sources = ("source", "src") if answer in ("target", "tgt") else ()  # elsewhere, a source is a provenance
        context = [column for name in (*CONTEXT, *sources) if (column := self.spare([name])) not in (None, prompt)]
        if normal_name(prompt) == "prompt":  # it may end where the answer begins
            lead, context = context + lead, []
        parts = {"lead": ",".join(lead), "prompt": prompt, "context": ",".join(context)}
        return {part: (columns or None) if prompt else None for part, columns in parts.items()}

    def has(self, synonyms: Iterable[str]) -> bool:
        return any(name in self.by_name for name in synonyms)

    def one(self, part: str, synonyms: Iterable[str]) -> str | None:
        if (given := getattr(self.named, part)) is not None:
            if any(normal_name(name) not in self.by_name for name in given.split(",")):
                raise ValueError(f"{part}_column is {given!r}, but the columns are {self.columns}. Name one of them.")
            return ",".join(self.by_name[normal_name(name)] for name in given.split(","))
        matches = [self.by_name[name] for name in synonyms if name in self.by_name]
        if len(matches) > 1:
            raise ValueError(f"Of the columns {self.columns}, any of {matches} could be the {part}. Set {part}_column.")
        return matches[0] if matches else None

    def need(self, part: str, synonyms: Iterable[str]) -> str:
        if (column := self.one(part, synonyms)) is None:
            raise ValueError(
                f"None of the columns {self.columns} is known as the {part}. Name it with {part}_column.{_HEADER}"
            )
        return column


def text_or_pair(found: ColumnMatcher, label: str | None = None) -> Columns:
    pairs = [pair for pair in PAIRS if set(pair) <= set(found.by_name)]
    if len(pairs) == 1 and not found.named.text:
        return Columns(text=found.by_name[pairs[0][0]], text_pair=found.one("text_pair", pairs[0][1:]), label=label)
    return Columns(text=found.need("text", TEXT), text_pair=found.one("text_pair", ()), label=label)


def prompt_and_answer(found: ColumnMatcher, purpose: str, decoder: bool) -> Columns:
    """Or, unless the answer is for a `decoder`, a conversation or plain text. Where a record has several of these
    shapes, the richest is read, and `Unread` sees to it that the others only repeat it.
    """
    named = found.named
    wanted = {"messages": named.messages, "prompt": named.prompt or named.completion, "text": named.text}
    fitting = [shape for shape, name in wanted.items() if name]
    if not fitting:
        pair = found.has(PROMPT) and (found.has(COMPLETION) or decoder)
        possible = {"messages": found.has(MESSAGES) and not decoder, "prompt": pair, "text": found.has(TEXT)}
        fitting = [shape for shape, fits in possible.items() if fits][:1]
    if len(fitting) != 1 or (decoder and fitting != ["prompt"]):
        flags = "prompt_column and completion_column" + ("" if decoder else ", text_column, or messages_column")
        cause = f"fit more than one shape ({' and '.join(fitting)})" if len(fitting) > 1 else "fit no known shape"
        raise ValueError(f"The columns {found.columns} {cause} for {purpose}. Name them with {flags}.{_HEADER}")
    if fitting == ["text"]:
        return Columns(text=found.need("text", TEXT))
    beside = {} if decoder else found.beside_turns()
    if fitting == ["messages"]:
        return Columns(messages=found.need("messages", MESSAGES), **beside)
    completion = (found.one if decoder else found.need)("completion", COMPLETION)
    if not (prompt := found.prompt(completion))["prompt"]:
        found.need("prompt", ())
    reasoning = None if decoder else found.spare(REASONING)
    return Columns(completion=completion, reasoning=reasoning, **prompt, **beside)


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """Lower case, with underscores for spaces."""
    return re.sub(r"\s+", "_", name.strip().lower())


def splits_named_by(name: str) -> list[str]:
    """By its words, as on the Hub. Held-out ones first, as to leave data out of training is the lesser mistake."""
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return [split for split in ("validation", "test", "train") if any(map(_SPLIT_WORDS[split].fullmatch, words))]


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

    def check(self, record: Mapping[str, object], columns: Columns) -> None:
        for name in self.verdicts:
            answer = str(record.get(columns.completion or "")).strip().lower()
            verdict, is_feedback = str(record.get(name)).strip("[] ").lower(), normal_name(name) in _FEEDBACK
            if (verdict in BAD or (is_feedback and verdict == "true")) and verdict != answer:
                raise ValueError(_of_a_verdict(name, record[name]))
        spare = {name: _spare_texts(name, record.get(name)) for name, _ in self.least_words}
        if filled := [name for name, least in self.least_words if any(_words(text) >= least for text in spare[name])]:
            read = list(_texts(columns.values(record)))
            if lost := [name for name in filled if not _repeats(name, " ".join(spare[name]), read)]:
                raise ValueError(_of_texts(lost, spare[lost[0]][0], columns))


def is_a_switch(text: str) -> bool:
    return text.strip().lower() in _SWITCHES


def _spare_texts(name: str, value: object) -> list[str]:
    if value not in (None, "", []) and _AN_OPTION.fullmatch(normal_name(name)):
        return [str(value)]
    return [text for text in _texts(value) if not is_a_switch(text)]


def _texts(value: object) -> Iterator[str]:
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


def _of_a_verdict(name: str, value: object) -> str:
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
