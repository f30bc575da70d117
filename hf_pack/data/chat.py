"""Conversations as text, and where in that text the assistant speaks.

Most chat templates carry no generation markers, and many render a turn differently once another follows it. So each
reply is located in the *whole* rendered conversation: render it again with that reply swapped for a marker, and see
which stretch of the text changed.
"""

import json
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]
Span = tuple[int, int]

_MARKER = "\ue000reply\ue001"  # private-use characters, which no real reply starts or ends with
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


class Chat:
    """A tokenizer's chat template. What the template cannot render is written into the messages, not lost."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                "The data holds conversations, but the tokenizer has no chat template. Use an instruction-tuned model, "
                "or set tokenizer.chat_template."
            )
        self.tokenizer = tokenizer
        user, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        function = {"name": "probe_name", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"type": "function", "id": "call00000", "function": {"name": "probe_name", "arguments": {}}}
        calling = {**reply, "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "call00000", "content": "probe_name"}
        self.takes_system = self._shows([{"role": "system", "content": "probe_name"}, user, reply])
        self.takes_tools = self._shows([user, reply], [{"type": "function", "function": function}])
        self.takes_calls = self._shows([user, calling])
        self.takes_results = self._shows([user, calling if self.takes_calls else reply, result])

    def render(self, messages: list[Message], tools: list[Any] | None, first_target: int = 0) -> tuple[str, list[Span]]:
        """The conversation's text and the span of each assistant turn from message `first_target` on."""
        turns = len(messages) - first_target
        messages, tools = self._adapted(messages, tools)
        try:
            text = self._text(messages, tools)
            replies = [i for i in range(max(0, len(messages) - turns), len(messages)) if _is_target(messages[i])]
            return text, [self._span(text, messages, tools, turn) for turn in replies]
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses this conversation: {error}") from None

    def _span(self, text: str, messages: list[Message], tools: list[Any] | None, turn: int) -> Span:
        swapped = [*messages[:turn], {"role": "assistant", "content": _MARKER}, *messages[turn + 1 :]]
        before, marker, after = self._text(swapped, tools).partition(_MARKER)
        if not marker:
            raise ValueError(f"the chat template leaves out message {turn}, so it cannot be a target.")
        start = len(before)
        if not text.startswith(before):  # the real turn opens differently, with reasoning or a tool call
            start = len(commonprefix([text, self._text(messages[:turn], tools, add_generation_prompt=True)]))
        same_end = len(after) if text.endswith(after) else len(commonprefix([text[::-1], after[::-1]]))
        return start, max(start, len(text) - same_end)

    def _text(self, messages: list[Message], tools: list[Any] | None, **options: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def _shows(self, messages: list[Any], tools: list[Any] | None = None) -> bool:
        try:
            return "probe_name" in self._text(messages, tools)
        except (TemplateError, TypeError, ValueError):
            return False

    def _adapted(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
        messages = [dict(message) for message in messages]
        if tools and not self.takes_tools:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0]["content"] = f"{messages[0]['content']}\n\n<tools>\n{_json(tools)}\n</tools>".lstrip()
            tools = None
        for message in messages:
            if "tool_calls" in message and not self.takes_calls:
                calls = [call.get("function", call) for call in message.pop("tool_calls")]
                written = [f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls]
                message["content"] = "\n".join(filter(None, [message["content"], *written]))
            if message["role"] == "tool" and not self.takes_results:
                message.update(role="user", content=f"<tool_response>\n{message['content']}\n</tool_response>")
        if messages[0]["role"] == "system" and not self.takes_system and len(messages) > 1:
            system = messages.pop(0)
            messages[0]["content"] = f"{system['content']}\n\n{messages[0]['content']}"
        return messages, tools


def read_messages(value: Any) -> list[Message]:
    """OpenAI-style or ShareGPT turns, as OpenAI-style messages."""
    turns = _decoded(value, "the conversation")
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, Mapping) for turn in turns):
        raise ValueError("a conversation must be a non-empty list of {role, content} or {from, value} objects.")
    return [_read_turn({key: item for key, item in turn.items() if item is not None}) for turn in turns]


def read_tools(value: Any) -> list[Any] | None:
    tools = _decoded(value, "tools") if value else None
    tools = [tools] if isinstance(tools, Mapping) else tools or []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _read_turn(turn: Message) -> Message:
    role, content = str(turn.pop("role", None) or turn.pop("from", "")).lower(), turn.pop("content", None)
    content = turn.pop("value", "") if content is None else content
    if isinstance(content, list):
        if any(not isinstance(part, Mapping) or part.get("type") != "text" for part in content):
            raise ValueError("a message holds an image or another part that is not text. hf_pack packs text only.")
        content = "".join(part["text"] for part in content)
    if role == "function_call":
        calls = _decoded(content, "a function_call")
        role, content = "assistant", ""
        turn["tool_calls"] = [
            {"type": "function", "function": c} for c in (calls if isinstance(calls, list) else [calls])
        ]
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise ValueError(f"a message has the role {role!r}. Use one of {', '.join(_KNOWN_ROLES)}.")
    calls = [_read_call(call) for call in _decoded(turn.pop("tool_calls", []), "tool_calls")]
    message = {"role": role, "content": content if isinstance(content, str) else _json(content), **turn}
    return {**message, "tool_calls": calls} if calls else message


def _read_call(call: Message) -> Message:
    """Templates expect a call's arguments as an object; the OpenAI format stores them as a string."""
    function = dict(call.get("function") or call)
    function["arguments"] = _decoded(function.get("arguments") or {}, "a tool call's arguments")
    return {**(call if "function" in call else {"type": "function"}), "function": function}


def _is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _decoded(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{what} is a string that is not valid JSON ({error}).") from None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
