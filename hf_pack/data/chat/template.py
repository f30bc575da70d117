"""A chat template, and what a few probing conversations show of it: what it can render, and how it ends a reply."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat.messages import IMAGE, REASONING, Message, Tools, as_json, turn

TemplateSource = str | dict[str, str]  # Jinja text, or several by name

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_SWITCH = r"/\w*think\b"  # a user's way to turn reasoning on or off
_THINKING_SWITCHES = ("enable_thinking", "thinking")
CLOSED_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*\Z")
_ENDS_ANY_TEXT = re.compile(r"<\|(end_?of_?text|eom_id)\|>")
_FIRST_MARKS = 12  # characters that a formatted text has in common with any other
_CLOCK = "strftime_now"
_OURS = ("tools", "tokenize", "add_generation_prompt", "continue_final_message", "chat_template", "messages")

USER, REPLY = turn("user", "probe_question"), turn("assistant", "probe_reply")
SYSTEM, _NEXT = turn("system", "probe_system"), turn("user", "probe_next")
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_FUNCTION = {"name": "look_up", "description": "probe_description", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]


def calling(*values: str) -> Message:
    functions = [{"name": "look_up", "arguments": {"key": value}} for value in values]
    calls = [{"type": "function", "id": f"call{at:05}", "function": function} for at, function in enumerate(functions)]
    return turn("assistant", "") | {"tool_calls": calls}


_CALL = calling("probe_value")
RESULT = turn("tool", "probe_result") | {"tool_call_id": "call00000", "name": "look_up"}


class Refusal(ValueError):
    """The template raised."""


class Stops(NamedTuple):
    reply: str | None  # what ends the last reply of a conversation
    call: str | None
    every: tuple[str, ...]


class Template:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        source: TemplateSource,
        kwargs: Mapping[str, Any],
        *,
        date: str | None = None,
        with_images: bool = False,
    ) -> None:
        """Given a `date`, that is its today. `with_images`, each `IMAGE` in a message is a part of its own."""
        if reserved := [name for name in kwargs if name in _OURS]:
            raise ValueError(f"chat_template_kwargs holds {reserved[0]!r}, which hf_pack sets itself. Remove it.")
        self.tokenizer, self.kwargs, self._with_images = tokenizer, kwargs, with_images
        sources = {"default": source} if isinstance(source, str) else source
        self._sources = {name: _on_day(text, date) for name, text in sources.items()} if date else sources
        self.text = "\n".join(sources.values())
        named = [token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)]
        added = [token for token in tokenizer.get_added_vocab() if token.strip() and token in self.text]
        self._token = re.compile(f"{_any_of([*named, *added])}|{_TAG}")
        self._piece = re.compile(rf"{self._token.pattern}|\w+|.", re.DOTALL)
        tags = re.findall(f"{_TAG}|{_SWITCH}", self.text) + [IMAGE] * with_images
        self.tags = re.compile(f"({_any_of(tags)})")  # which it may look for
        self.in_parts = self.arguments_as_text = False
        if not self.shows("probe_reply", [USER, REPLY]):
            self.in_parts = True
            self.in_parts = self.shows("probe_reply", [USER, REPLY])
        if not self.takes_calls:
            self.arguments_as_text = True
            del self.takes_calls

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        source = self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default")
        options = {"tools": tools, "chat_template": source, "add_generation_prompt": prompt, **self.kwargs}
        try:
            return self.tokenizer.apply_chat_template(list(map(self._shaped, messages)), tokenize=False, **options)
        except Exception as error:  # a template is a program, and fails as one
            raise Refusal(f"the chat template refuses this conversation: {error}") from None

    def common_start(self, one: str, other: str) -> str:
        """In whole tags and words: `<think>` and `</think>` have nothing in common."""
        if other.startswith(one):
            return one
        end = 0
        for mine, theirs in zip(self._piece.finditer(one), self._piece.finditer(other), strict=False):
            if mine[0] != theirs[0]:
                break
            end = mine.end()
        return one[:end]

    def names(self, word: str) -> bool:
        return re.search(rf"\b{re.escape(word)}\b", self.text) is not None

    def names_role(self, role: str) -> bool:
        return any(f"{quote}{role}{quote}" in self.text for quote in "'\"")

    @cached_property
    def takes_tools(self) -> bool:
        return self.shows("look_up", [USER, REPLY], TOOLS)

    @cached_property
    def takes_calls(self) -> bool:
        return self.shows("probe_value", [USER, _CALL], TOOLS)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self.shows("probe_second", [USER, calling("probe_value", "probe_second")], TOOLS)

    @cached_property
    def takes_results(self) -> bool:
        return self.shows("probe_result", [USER, _CALL if self.takes_calls else REPLY, RESULT], TOOLS)

    @cached_property
    def needs_reasoning_apart(self) -> bool:
        """Whether it has a form for reasoning, and does not make that of `<think>` in a reply's text."""
        inline = self._try([USER, turn("assistant", "<think>probe_thought</think>probe_reply")])
        apart = self._try([USER, REPLY | dict.fromkeys(REASONING, "probe_thought")])
        return "probe_thought" in apart and _squeezed(inline) != _squeezed(apart)

    @cached_property
    def prompts(self) -> bool:
        """Whether it heeds `add_generation_prompt`."""
        return self._after("probe_question", [USER], prompt=True) != self._after("probe_question", [USER])

    @cached_property
    def closes_turns(self) -> bool:
        return self._token.search(self._after("probe_reply", [USER, REPLY])) is not None

    @cached_property
    def stops(self) -> Stops:
        """They come from comparing what follows a reply at the end of a conversation, and in its middle.

                      at the end               in the middle                stops
        ChatML        <|im_end|>               <|im_end|><|im_start|>user   <|im_end|>
        Phi-3         <|end|><|endoftext|>     <|end|><|user|>              <|end|>
        gpt-oss       <|return|>               <|end|><|start|>user         <|return|>, <|end|>
        GLM                                    <|user|>                     <|user|>
        """
        last, middle = self._endings("probe_reply", REPLY, _NEXT)
        prompt = self._token.findall(self._after("probe_question", [USER], prompt=True))
        if len(prompt) > 1 and last[-len(prompt) :] == prompt:  # it ends with a generation prompt, asked for or not
            last = last[: 1 - len(prompt)]
        shared = commonprefix([last, middle])
        every = shared[-1:] or [*last[-1:], *middle[:1]]
        reply = call = every[0] if every else self.tokenizer.eos_token
        if self.takes_calls:
            last, middle = self._endings("probe_value", _CALL, RESULT if self.takes_results else _NEXT)
            known, shared = [token for token in last + middle if token in every], commonprefix([last, middle])
            found = known or (shared[-1:] if self.closes_turns else middle[len(shared) :])
            call = found[0] if found else call
        return Stops(reply, call, tuple(dict.fromkeys(filter(None, [*every, reply, call]))))

    @cached_property
    def final_stops(self) -> tuple[str, ...]:
        """Those at which generation may end. gpt-oss also closes its reasoning with `<|end|>`, and then goes on."""
        reasoned = self._after("probe_thought", [USER, REPLY | dict.fromkeys(REASONING, "probe_thought")])
        within = reasoned.rpartition("probe_reply")[0]
        return tuple(stop for stop in self.stops.every if stop == self.stops.reply or stop not in within)

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.stops.every))

    @cached_property
    def controls(self) -> tuple[str, ...]:
        """The tokens that begin or end a turn or a text. Those of reasoning and of calls belong inside a reply."""
        added, named = self.tokenizer.get_added_vocab(), self.tokenizer.special_tokens_map
        opening = self._token.findall(self._start)  # a default system message between these may name other tags
        tokens = {
            *opening[:2],
            *opening[-1:],
            *self._token.findall(self._before_reply + self._after_reply),
            *self.stops.every,
            *(named.get(f"{name}_token", "") for name in ("bos", "eos", "pad")),
            *filter(_ENDS_ANY_TEXT.fullmatch, added),
        }
        return tuple(sorted(token for token in tokens if token in added and token[2:] and "think" not in token.lower()))

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.controls))

    @cached_property
    def boundaries(self) -> tuple[str, ...]:
        """The control tokens that the tokenizer cuts a text at before it does anything else."""
        added = self.tokenizer.added_tokens_decoder.values() if getattr(self.tokenizer, "is_fast", False) else ()
        cuts = [token.content for token in added if not (token.normalized or token.single_word)]
        return tuple(token for token in cuts if token in self.controls)

    def has_formatted(self, prompt: str) -> bool:
        """Whether the prompt has a user's turn in this template's form, and begins as that form does."""
        between = _squeezed(self._after_reply)
        opening = self.stop_pattern.split(between)[-1].removeprefix(self.tokenizer.bos_token or "") or between
        header, text = (re.sub("(</?think>)+$", "", _squeezed(part)) for part in (self._before_reply, prompt))
        if not opening or opening not in text:
            return False
        bos = self.tokenizer.bos_token or ""
        starts = [
            _squeezed(start.partition("probe_")[0]).removeprefix(bos) for start in (self._start, self._try([USER]))
        ]
        if text.startswith((opening, *self.controls, *(start[:_FIRST_MARKS] for start in starts if start))):
            return True
        return bool(not starts[0] and header and text.endswith(header))  # nothing marks a system message

    @cached_property
    def image_text(self) -> str:
        """What it writes for an image, with the tokens round it."""
        texts = [self._try([USER | {"content": start + USER["content"]}]) for start in (IMAGE, "")]
        shown, plain = (text.partition(USER["content"])[0] for text in texts)
        return shown.removeprefix(self.common_start(shown, plain))

    @cached_property
    def closing(self) -> str:
        """What follows the last reply, up to and with its stop token."""
        before, stop, _ = self._after("probe_reply", [USER, REPLY]).partition(self.stops.reply or "\0")
        return before + stop if stop else self.stops.reply or ""

    @cached_property
    def thinking_switch(self) -> dict[str, bool]:
        """The variable that turns reasoning on, if the generation prompt leaves no room for it otherwise."""
        prompt = self._after("probe_question", [USER], prompt=True)
        reasoned = self._after("probe_question", [USER, REPLY | dict.fromkeys(REASONING, "probe_thought")])
        if CLOSED_THOUGHT.search(prompt) or not reasoned.startswith(prompt.rstrip()):
            for name in (name for name in _THINKING_SWITCHES if name not in self.kwargs and self.names(name)):
                switched = Template(self.tokenizer, self._sources, {**self.kwargs, name: True})
                if switched._after("probe_question", [USER], prompt=True) != prompt:
                    return {name: True}
        return {}

    @cached_property
    def _start(self) -> str:
        """What comes before the first message's text."""
        opened = [SYSTEM, USER] if self.shows("probe_system", [SYSTEM, USER]) else [USER]
        return self._try(opened).partition("probe_")[0]

    @cached_property
    def _before_reply(self) -> str:
        return self._after("probe_question", [USER, REPLY, _NEXT]).partition("probe_reply")[0]

    @cached_property
    def _after_reply(self) -> str:
        return self._after("probe_reply", [USER, REPLY, _NEXT]).partition("probe_next")[0]

    def _endings(self, word: str, reply: Message, following: Message) -> tuple[list[str], list[str]]:
        """The special tokens after `reply`: when it is last, and up to the text of a message that follows."""
        tools = TOOLS if reply is _CALL else None
        middle = self._after(word, [USER, reply, following], tools).partition(following["content"])[0]
        return self._token.findall(self._after(word, [USER, reply], tools)), self._token.findall(middle)

    def _after(self, word: str, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        return "".join(re.split(word, self._try(messages, tools, prompt), maxsplit=1, flags=re.IGNORECASE)[1:])

    def shows(self, word: str, messages: list[Message], tools: Tools = None) -> bool:
        return word in self._try(messages, tools).lower()

    def _try(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except Refusal:
            return ""

    def _shaped(self, message: Message) -> Message:
        if self._with_images and IMAGE in message["content"]:
            pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
            parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
            message = message | {"content": parts}
        elif self.in_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.arguments_as_text and "tool_calls" in message:
            calls = [
                call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
        return message


def date_in(tokenizer: PreTrainedTokenizerBase | None, source: TemplateSource | None) -> str | None:
    """Today, if the template asks for it."""
    if tokenizer is None or _CLOCK not in str(source):
        return None
    return tokenizer.apply_chat_template([USER], chat_template=f"{{{{ {_CLOCK}('%Y-%m-%d') }}}}", tokenize=False)


def _on_day(source: str, date: str) -> str:
    """transformers lets no function be passed to a template, so each call is replaced by its result."""
    day = datetime.fromisoformat(date)
    return re.sub(rf"""{_CLOCK}\(\s*(['"])(.*?)\1\s*\)""", lambda call: f"({day.strftime(call[2])!r})", source)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text)))) or "(?!)"
