"""A chat template that does by itself what `rewriting.py` did to the training data, so that inference sees the same."""

import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat.messages import turn
from hf_pack.data.chat.render import Chat
from hf_pack.data.chat.template import REPLY, RESULT, TOOLS, USER, Refusal, Template, calling

_PREAMBLE = Path(__file__).with_name("preamble.jinja")
_SYSTEM = turn("system", "probe_system")


def saved_template(tokenizer: PreTrainedTokenizerBase, source: Any, kwargs: dict[str, Any]) -> Any:
    """`source` is the Jinja text, or several by name."""
    template = Template(tokenizer, source, kwargs)
    takes = {
        "tools": template.takes_tools,
        "calls": template.takes_calls,
        "argument objects": not (template.takes_calls and template.arguments_as_text),
        "results": template.takes_results,
        "text": not template.in_parts,
        "system": template.shows("probe_system", [_SYSTEM, USER, REPLY]),
        "later system": template.shows("probe_system", [USER, REPLY, _SYSTEM, USER, REPLY]),
        "developer": template.shows("probe_system", [_SYSTEM | {"role": "developer"}, USER, REPLY]),
    }
    if not (lacks := [name for name, taken in takes.items() if not taken]):
        return source
    opening = "{#- Added by hf_pack: writes into the text what this template has no form for. -#}\n"
    opening += f"{{%- set lacks = {lacks!r} -%}}\n{_PREAMBLE.read_text(encoding='utf-8').rstrip()}"

    def extended(text: str) -> str:
        return opening + "{{- '' }}" + text  # so that white space at its start stays

    saved = extended(source) if isinstance(source, str) else {name: extended(text) for name, text in source.items()}
    if not _writes_alike(tokenizer, source, saved, kwargs):
        warnings.warn(
            "hf_pack: the saved chat template does not write every tool conversation as training did. Compare "
            "apply_chat_template with what preview=1 shows, before you serve the model.",
            stacklevel=2,
        )
    return saved


def _writes_alike(tokenizer: PreTrainedTokenizerBase, source: Any, saved: Any, kwargs: dict[str, Any]) -> bool:
    messages = [_SYSTEM, USER, calling("probe_value"), RESULT, REPLY]
    try:
        ((trained, _),) = Chat(tokenizer, source, False).render(messages, TOOLS, kwargs).sequences
        return trained.startswith(Template(tokenizer, saved, kwargs).render(messages, TOOLS))
    except Refusal:
        return False
