"""TRL's chat templates, read where they are installed, and model-written conversations to put to them.

Every text in a conversation is a word of its own, so a check can tell where it went.
"""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_pack.core.example import IGNORE
from hf_pack.core.traits import Task, Traits
from hf_pack.data.encode import ChatOptions
from hf_pack.data.options import DataOptions
from hf_pack.data.source import Corpus
from hf_pack.objectives.usual import schema_for


def trl_templates() -> dict[str, str]:
    spec = find_spec("trl")
    paths = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja")) if spec and spec.origin else []
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def tokenizer_for(template: str, eos: str = "</s>") -> Any:
    """One token per byte, and one for each tag that the template writes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tags = sorted(set(re.findall(r"<[^<>\s'+{}]+>|\[/?[A-Z_]{3,}\]", template)))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, extra_special_tokens=tags, chat_template=template
    )


def corpus_of(records: Any, tokenizer: Any, separate: bool | None = None, **kwargs: Any) -> Corpus:
    chat = ChatOptions(kwargs=kwargs, separate_turns=separate)
    return Corpus(records, DataOptions(schema_for(Traits(Task.CAUSAL)), tokenizer, chat=chat, progress=False))


def read_back(corpus: Corpus, tokenizer: Any, row: int = 0) -> tuple[list[str], list[str]]:
    """The text of each of an example's sequences, and each stretch of its targets."""
    texts, targets = [], []
    for sequence in corpus[row].sequences.values():
        texts.append(tokenizer.decode(sequence.input_ids))
        stretches = groupby(sequence.target_labels.tolist(), lambda label: label != IGNORE)
        targets += [tokenizer.decode(list(stretch)) for is_target, stretch in stretches if is_target]
    return texts, targets


def say(role: str, content: str, **others: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **others}


def call(*numbers: int, content: str = "", **others: Any) -> dict[str, Any]:
    functions = [{"name": f"tide_{own}", "arguments": {"port": f"ARGUMENT{own}"}} for own in numbers]
    calls = [
        {"type": "function", "id": f"call0000{own}", "function": f} for own, f in zip(numbers, functions, strict=True)
    ]
    return say("assistant", content, tool_calls=calls, **others)


def result(number: int) -> dict[str, Any]:
    return say("tool", f"RESULT{number}", tool_call_id=f"call0000{number}", name=f"tide_{number}")


def reasoning_chat(turns: int, calls: int = 0) -> dict[str, Any]:
    """Each reply has reasoning, and follows so many calls."""
    messages = []
    for turn in range(turns):
        messages.append(say("user", f"QUESTION{turn:03}"))
        messages += [call(1, reasoning_content=f"PLAN{turn:03}"), result(1)] * calls
        messages.append(say("assistant", f"REPLY{turn:03}", reasoning_content=f"THOUGHT{turn:03}"))
    return {"messages": messages} | ({"tools": TOOLS} if calls else {})


_PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": f"tide_{own}", "description": f"TOOL{own}", "parameters": _PORT}}
    for own in (1, 2)
]
ASK, ASK_AGAIN = say("user", "QUESTION1"), say("user", "QUESTION2")
REPLY, REPLY_AGAIN = say("assistant", "REPLY1"), say("assistant", "REPLY2")
CONVERSATIONS: dict[str, dict[str, Any]] = {
    "plain": {"messages": [ASK, REPLY]},
    "multi-turn": {"messages": [ASK, REPLY, ASK_AGAIN, REPLY_AGAIN]},
    "system": {"messages": [say("system", "SYSTEM1"), ASK, REPLY]},
    "later system": {
        "messages": [say("system", "SYSTEM1"), ASK, REPLY, say("system", "SYSTEM2"), ASK_AGAIN, REPLY_AGAIN]
    },
    "developer": {"messages": [say("system", "SYSTEM1"), say("developer", "SYSTEM2"), ASK, REPLY]},
    "tool chain": {
        "messages": [ASK, call(1), result(1), call(2), result(2), REPLY, ASK_AGAIN, REPLY_AGAIN],
        "tools": TOOLS,
    },
    "last call": {"messages": [ASK, call(1)], "tools": TOOLS},
    "parallel calls": {"messages": [ASK, call(1, 2), result(1), result(2), REPLY], "tools": TOOLS},
    "text beside a call": {"messages": [ASK, call(1, content="REPLY2"), result(1), REPLY], "tools": TOOLS},
    "reasoning": {
        "messages": [
            ASK,
            REPLY | {"reasoning_content": "THOUGHT1"},
            ASK_AGAIN,
            REPLY_AGAIN | {"reasoning_content": "THOUGHT2"},
        ]
    },
    "reasoning in the text": {
        "messages": [
            ASK,
            say("assistant", "<think>THOUGHT1</think>\n\nREPLY1"),
            ASK_AGAIN,
            say("assistant", "<think>THOUGHT2</think>\n\nREPLY2"),
        ]
    },
    "reasoning before a call": {
        "messages": [ASK, call(1, reasoning_content="THOUGHT1"), result(1), REPLY | {"reasoning_content": "THOUGHT2"}],
        "tools": TOOLS,
    },
}
