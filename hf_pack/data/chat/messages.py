"""Turns as people store them, read into OpenAI-style messages whose content is one string."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
Tools = list[Any] | None
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read, so all are filled
_SYNONYMS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_SYNONYMS |= dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool")
_CONTENT = ("content", "value", "text", "message", "parts", "refusal")
_LOSS_FLAGS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable")
BAD = {"false", "0", "0.0", "-1", "-1.0", "no", "bad", "negative", "rejected", "incorrect", "wrong", "undesirable"}
BAD |= {"dislike", "thumbs_down"}
_TRUTHS = {"true": 1, "false": 0, "1": 1, "0": 0}
_PART_OF_A_TURN = re.compile(r"thoughts?|context|documents|reasoning_\w+|tools|functions|function_calls")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join([*ROLES, *_SYNONYMS])})["']""", re.IGNORECASE)
_OPENS_A_TURN = re.compile(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""")
_SAYS = re.compile(r"""["'](content|value|text|parts|message|tool_calls)["']\s*:""")
_LONGEST_LITERAL = 2**21
_NO_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "tool_call": "call"}
_PARTS |= {"reasoning": "reasoning", "thinking": "reasoning"}
IMAGE, IMAGE_PARTS = "<image>", ("image", "image_url", "input_image")  # in a message's text, and as its parts
_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio", "file")


def read_messages(value: object, padded: bool = False) -> list[Message]:
    """OpenAI-style or ShareGPT turns. A turn that says whether it is trained on gets a `weight` of 0 or 1.

    Arrow gives every object of a column the same keys. If the turns are `padded` so, a null argument is not one.
    """
    turns = decoded(value, "the conversation")
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, Mapping) for turn in turns):
        raise ValueError("a conversation must be a non-empty list of {role, content} or {from, value} objects.")
    turns = without_nulls(turns) if padded or is_padded(turns) else turns
    return [_read_turn({key: item for key, item in turn.items() if item is not None}) for turn in turns]


def spells_turns(value: object) -> bool:
    """Whether it is a text that spells out turns, as a CSV's cell does."""
    if not isinstance(value, str):
        return False
    return bool(_OPENS_A_TURN.match(value) and _SPEAKER.search(value) and _SAYS.search(value))


def as_turns(value: Any, column: str | None) -> Any:
    """A list, if the value is one turn or several in any spelling. Any other value stays as it is."""
    value = decoded(value, repr(column)) if spells_turns(value) else value
    return [value] if isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(value) else value


def read_history(value: object) -> list[Message]:
    """Alpaca's earlier rounds."""
    rounds = decoded(value, "history") if value else []
    if isinstance(rounds, list) and rounds and all(isinstance(turn, Mapping) for turn in rounds):
        return read_messages(rounds)
    if not isinstance(rounds, list) or not all(map(_is_round, rounds)):
        raise ValueError("history must be a list of [instruction, output] pairs. Correct it, or remove the column.")
    return [turn(role, str(text)) for pair in rounds for role, text in zip(("user", "assistant"), pair, strict=True)]


def _is_round(pair: object) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and None not in pair


def read_tools(value: object, padded: bool = False) -> Tools:
    tools = decoded(without_nulls(value) if padded else value, "tools") if value else None
    tools = [decoded(tool, "a tool") for tool in ([tools] if isinstance(tools, Mapping) else tools or [])]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise ValueError("tools must be a list of JSON schemas, one for each function.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def stray_keys(message: Message) -> list[str]:
    """Those that are not read, though their name says that they hold part of it, or it says nothing elsewhere."""
    says_nothing = not (message["content"].strip() or "tool_calls" in message)
    known = ("role", "content", "name", "id", "tool_call_id", "recipient", "channel", "type", *REASONING)
    filled = [key for key, value in message.items() if isinstance(value, str | list | dict) and value]
    return [key for key in filled if key not in known and (says_nothing or _PART_OF_A_TURN.fullmatch(key))]


def has_reasoning(message: Message) -> bool:
    thought, closing, _ = message["content"].rpartition("</think>")
    return bool(message.get(REASONING[0]) or (closing and thought.replace("<think>", "").strip()))


def with_reasoning_apart(message: Message) -> Message:
    """The thought that a reply's text opens with, moved to the key that templates read."""
    thought, closing, text = message["content"].lstrip().partition("</think>")
    if message["role"] != "assistant" or message.get(REASONING[0]) or not (closing and thought.startswith("<think>")):
        return message
    return with_reasoning(message | {"content": text.lstrip()}, thought.removeprefix("<think>").strip())


def is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def with_reasoning(message: Message, reasoning: str | None) -> Message:
    others = {key: value for key, value in message.items() if key not in REASONING}
    return others if reasoning is None else others | dict.fromkeys(REASONING, reasoning)


def is_padded(turns: object) -> bool:
    """Whether these turns have been through Arrow, even if they are in a list or a file by now."""
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        return False
    has_nulls = any(turn.get(key, ()) is None for turn in turns for key in ("tool_calls", "function_call"))
    return has_nulls and all(turn.keys() == turns[0].keys() for turn in turns)


def has_whole_floats(value: object, in_arguments: bool = False) -> bool:
    """Among the arguments of calls, where those are objects and not JSON strings."""
    if isinstance(value, Mapping):
        return any(has_whole_floats(item, in_arguments or key == "arguments") for key, item in value.items())
    if isinstance(value, list):
        return any(has_whole_floats(item, in_arguments) for item in value)
    return in_arguments and isinstance(value, float) and value.is_integer()


def without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def decoded(value: Any, what: str) -> Any:
    """A text is read as JSON, or in Python's spelling, which pandas writes into a CSV, at times without commas."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError) as error:
        if len(value) <= _LONGEST_LITERAL:
            with suppress(*_NO_LITERAL), warnings.catch_warnings(action="ignore"):
                if isinstance(literal := ast.literal_eval(value.strip().replace("}\n {", "}, {")), list | dict):
                    return literal
        raise ValueError(f"{what} is a string that is not valid JSON ({error}).") from None


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_turn(given: Message) -> Message:
    """`given` holds no null."""
    if media := [key for key in given if given[key] and key.removesuffix("s") in ("image", "audio", "video")]:
        raise ValueError(
            f"a message has the key {media[0]!r}, which would be left unread. Give an image as a part of its content. "
            "hf_pack packs text and images only."
        )
    role = str(given.pop("role", None) or given.pop("from", "")).lower()
    content = next((given.pop(key) for key in _CONTENT if key in given), "")
    reasoning = next((given[key] for key in REASONING if given.get(key)), given.get(REASONING[0]))
    calls = [call for key in ("tool_calls", "function_call") for call in _listed(given.pop(key, None), key)]
    if role in ("function_call", "tool_call"):
        calls += _listed(content, "a function_call")
        role, content = "assistant", ""
    role = _SYNONYMS.get(role, role)
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        texts = _read_parts(content)
        content, reasoning = "".join(texts["text"]), "".join(texts["reasoning"]) or reasoning
        calls += [call for text in texts["call"] for call in _listed(text, "a tool call")]
    if reasoning is not None and not isinstance(reasoning, str):
        raise ValueError(f"a message's reasoning is a {type(reasoning).__name__}. Give it as text.")
    weight = _read_flags(given, is_reply=role == "assistant")
    message = with_reasoning(turn(role, content if isinstance(content, str) else as_json(content)) | given, reasoning)
    return message | weight | ({"tool_calls": list(map(_read_call, calls))} if calls else {})


def _is_part(part: object) -> bool:
    """A tool's result may be a list of anything."""
    return isinstance(part, Mapping) and part.get("type") in (*_PARTS, *IMAGE_PARTS, *_MEDIA)


def _read_parts(parts: list[Any]) -> dict[str, list[Any]]:
    texts: dict[str, list[Any]] = {kind: [] for kind in _PARTS.values()}
    for part in ({"type": "text", "text": part} if isinstance(part, str) else part for part in parts):
        name = str(part.get("type", "text" if "text" in part else "")) if isinstance(part, Mapping) else ""
        if name in IMAGE_PARTS:
            texts["text"].append(IMAGE)
            continue
        if (kind := _PARTS.get(name)) is None:
            raise ValueError(f"a message holds a part of the type {name!r}. hf_pack packs text and images only.")
        text = next((part[key] for key in ("text", "value", "content", name) if part.get(key) is not None), None)
        if not isinstance(text, str) and (kind != "call" or text is None):
            raise ValueError(f"a part of a message has the keys {list(part)}. Put its text under 'text'.")
        texts[kind].append(text)
    return texts


def _read_flags(given: Message, is_reply: bool) -> Message:
    """Another turn than a reply asks for no loss by being labelled, or by not being masked."""
    if given.get("train_detail") or given.get("training_detail"):
        raise ValueError("a turn has loss flags for parts of its text. Flag whole turns, or give input_ids and labels.")
    flags = {name: given.pop(name) for name in (*_LOSS_FLAGS, "masked") if name in given}
    flags |= {name: given.pop(name) for name in ("label", "mask") if str(given.get(name)).lower() in _TRUTHS}
    flags |= {name: 0 for name in ("label", "kto_tag") if str(given.get(name)).lower() in BAD}
    trained = []
    for name, value in flags.items():
        meant = _TRUTHS.get(value.lower()) if isinstance(value, str) else value
        if meant not in (0, 1):
            raise ValueError(
                f"a turn has {name}={value!r}, but a turn is a target or it is not. Write 0 or 1, and weight whole "
                "examples with weight_column."
            )
        if is_reply or name in _LOSS_FLAGS:
            trained.append(bool(meant) != name.startswith("mask"))
    return {"weight": int(all(trained))} if trained else {}


def _listed(value: object, what: str) -> list[object]:
    calls = decoded(value, what) if value else []
    return calls if isinstance(calls, list) else [calls]


def _read_call(given: object) -> Message:
    """Templates expect a call's arguments as an object; the OpenAI format stores them as a string."""
    call = decoded(given, "a tool call")
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call must be like {{'name': ..., 'arguments': ...}}, not {str(call)[:60]}.")
    function = dict(function)
    arguments = function.get("arguments") or function.pop("parameters", None) or function.pop("args", None)
    function["arguments"] = decoded(arguments or {}, "a tool call's arguments")
    return {"type": "function", **(call if "function" in call else {}), "function": function}
