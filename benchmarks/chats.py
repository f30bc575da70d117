"""TRL's chat templates, model-written conversations to put to them, and what becomes of each.

Every text in a conversation is a word of its own, so a check can tell where it went.
"""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.harness import Run
from benchmarks.workloads import Record, read
from hf_pack.data.causal import stop_tokens
from hf_pack.data.records import Note, warnings_of
from hf_pack.data.source import Corpus


def measure() -> list[Run]:
    return [outcomes(name, template) for name, template in inference_templates().items()]


def outcomes(name: str, template: str) -> Run:
    """The template's stop tokens, and the kinds of conversation that it cannot take as they are."""
    tokenizer = tokenizer_for(template, eos="EOS")
    found: dict[str, list[str]] = {"stops": [], "rewritten": [], "separated": [], "refused": []}
    for kind, record in CONVERSATIONS.items():
        try:
            corpus = corpus_of([record], tokenizer)
        except ValueError:
            found["refused"].append(kind)
            continue
        found["stops"] = list(stop_tokens(corpus.spec))
        if warned := warnings_of(corpus.notes):
            raise AssertionError(f"On {name}, the conversation {kind!r} is not trained as written: {warned[0]}.")
        if Note.REWRITTEN in corpus.notes or Note.CALLS_IN_TURN in corpus.notes:
            found["rewritten"].append(kind)
        if Note.SEPARATED in corpus.notes:
            found["separated"].append(kind)
    return {"template": name} | found


def inference_templates() -> dict[str, str]:
    """Those that models ship with, and not TRL's own variants."""
    return {name: template for name, template in trl_templates().items() if not name.endswith("_training")}


def trl_templates() -> dict[str, str]:
    spec = find_spec("trl")
    paths = sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja")) if spec and spec.origin else []
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def tokenizer_for(template: str, eos: str = "</s>") -> PreTrainedTokenizerFast:
    """One token per byte, and one for each tag that the template writes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tags = sorted(set(re.findall(r"<[^<>\s'+{}]+>|\[/?[A-Z_]{3,}\]", template)))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, extra_special_tokens=tags, chat_template=template
    )


def corpus_of(
    records: Iterable[Record], tokenizer: PreTrainedTokenizerFast, separate: bool | None = None, **kwargs: Any
) -> Corpus:
    return read(records, tokenizer=tokenizer, template_kwargs=kwargs, separate_turns=separate)


def read_back(corpus: Corpus, tokenizer: PreTrainedTokenizerFast, row: int = 0) -> tuple[list[str], list[str]]:
    """The text of each of an example's sequences, and each stretch of its targets."""
    texts, targets = [], []
    for sequence in corpus[row].sequences.values():
        texts.append(tokenizer.decode(sequence.input_ids))
        stretches = groupby(sequence.target_labels.tolist(), lambda label: label != -100)
        targets += [tokenizer.decode(list(stretch)) for is_target, stretch in stretches if is_target]
    return texts, targets


def say(role: str, content: str, **others: Any) -> Record:
    return {"role": role, "content": content, **others}


def call(*numbers: int, content: str = "", **others: Any) -> Record:
    calls = []
    for number in numbers:
        function = {"name": f"tide_{number}", "arguments": {"port": f"ARGUMENT{number}"}}
        calls.append({"type": "function", "id": f"call0000{number}", "function": function})
    return say("assistant", content, tool_calls=calls, **others)


def result(number: int) -> Record:
    return say("tool", f"RESULT{number}", tool_call_id=f"call0000{number}", name=f"tide_{number}")


def reasoning_chat(turns: int, calls: int = 0) -> Record:
    """Each reply has reasoning, and follows so many calls."""
    messages = []
    for turn in range(turns):
        messages.append(say("user", f"QUESTION{turn:03}"))
        messages += [call(1, reasoning_content=f"PLAN{turn:03}"), result(1)] * calls
        messages.append(say("assistant", f"REPLY{turn:03}", reasoning_content=f"THOUGHT{turn:03}"))
    return {"messages": messages} | ({"tools": TOOLS} if calls else {})


_PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": f"tide_{at}", "description": f"TOOL{at}", "parameters": _PORT}}
    for at in (1, 2)
]
ASK, ASK_AGAIN = say("user", "QUESTION1"), say("user", "QUESTION2")
REPLY, REPLY_AGAIN = say("assistant", "REPLY1"), say("assistant", "REPLY2")
CONVERSATIONS: dict[str, Record] = {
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
