"""A chat template that does by itself what `rewriting.py` did to the training data, so that inference sees the same."""

import json
import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pack.data.chat.render import Chat
from hf_pack.data.chat.template import REPLY, RESULT, SYSTEM, TOOLS, USER, Template, calling

_PREAMBLE = Path(__file__).with_name("preamble.jinja")


def saved_template(tokenizer: PreTrainedTokenizerBase, source: Any, kwargs: dict[str, Any]) -> Any:
    """`source` is the Jinja text, or several by name."""
    template = Template(tokenizer, source, kwargs)
    takes = {
        "tools": template.takes_tools,
        "calls": template.takes_calls,
        "argument objects": not (template.takes_calls and template.arguments_as_text),
        "results": template.takes_results,
        "text": not template.in_parts,
        "system": template.shows("probe_system", [SYSTEM, USER, REPLY]),
        "later system": template.shows("probe_system", [USER, REPLY, SYSTEM, USER, REPLY]),
        "developer": template.shows("probe_system", [SYSTEM | {"role": "developer"}, USER, REPLY]),
    }
    if not (lacks := [name for name, taken in takes.items() if not taken]):
        return source
    opening = "{#- Added by hf_pack: writes into the text what this template has no form for. -#}\n"
    opening += f"{{%- set lacks = {lacks!r} -%}}\n{_PREAMBLE.read_text(encoding='utf-8').rstrip()}"

    saved = _opened_with(opening, source)
    if not _writes_alike(tokenizer, source, saved, kwargs):
        warnings.warn(
            "hf_pack: the saved chat template does not write every tool conversation as training did. Compare "
            "apply_chat_template with what preview=1 shows, before you serve the model.",
            stacklevel=2,
        )
    return saved


def with_defaults(source: Any, kwargs: dict[str, Any]) -> Any:
    """The variables that training gave the template hold unless a caller gives others."""
    values = {name: json.loads(json.dumps(value, default=str)) for name, value in kwargs.items() if name.isidentifier()}
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif -%}}\n"
        for name, value in values.items()
    ]
    opening = "{#- Added by hf_pack: the variables of training. -#}\n" + "".join(lines)
    return _opened_with(opening, source) if lines and not str(source).startswith(opening) else source


def _opened_with(opening: str, source: Any) -> Any:
    if not isinstance(source, str):
        return {name: _opened_with(opening, text) for name, text in source.items()}
    return opening + "{{- '' }}" + source  # so that white space at its start stays


def _writes_alike(tokenizer: PreTrainedTokenizerBase, source: Any, saved: Any, kwargs: dict[str, Any]) -> bool:
    messages = [SYSTEM, USER, calling("probe_value"), RESULT, REPLY]
    try:
        (trained,) = Chat(tokenizer, source, False).render(messages, TOOLS, kwargs).sequences
        return trained.text.startswith(Template(tokenizer, saved, kwargs).render(messages, TOOLS))
    except ValueError:
        return False
