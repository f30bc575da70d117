"""What becomes of each kind of conversation on each of TRL's chat templates. It needs no data and times nothing."""

from collections import defaultdict
from typing import Any

from benchmarks.chats import CONVERSATIONS, corpus_of, tokenizer_for, trl_templates
from benchmarks.markdown import stored, table
from hf_pack.data.causal import stop_tokens
from hf_pack.data.notes import Note, remarks_of, warnings_of


def measure() -> list[dict[str, Any]]:
    return [row(name, source) for name, source in trl_templates().items() if not name.endswith("_training")]


def row(name: str, source: str) -> dict[str, Any]:
    tokenizer = tokenizer_for(source, eos="EOS")
    found: dict[str, list[str]] = {"stops": [], "rewritten": [], "warned": [], "refused": []}
    for kind, record in CONVERSATIONS.items():
        try:
            corpus = corpus_of([record], tokenizer)
        except ValueError:
            found["refused"].append(kind)
            continue
        assert corpus.reading.encoder is not None
        found["stops"] = list(stop_tokens(corpus.reading.encoder))
        found["rewritten"] += [kind] * bool(remarks_of(corpus.notes))
        found["warned"] += [kind] * bool(warnings_of(corpus.notes) and Note.REASONING_HIDDEN not in corpus.notes)
        found["warned"] += ["reasoning"] * (
            Note.REASONING_HIDDEN in corpus.notes and "reasoning" not in found["warned"]
        )
    return {"template": name} | found


def templates() -> str:
    rows = stored("templates")["results"]
    groups = defaultdict(list)
    for own in rows:
        stops = " ".join(f"`{stop}`".replace("|", "\\|") for stop in own["stops"])
        groups[stops, *(", ".join(own[name]) for name in ("rewritten", "warned", "refused"))].append(own["template"])
    summary = (
        f"{len(rows)} templates and {len(CONVERSATIONS)} kinds of conversation: "
        f"{sum(len(own['refused']) for own in rows)} refusals."
    )
    header = ["templates", "stop tokens", "rewritten", "counted in a warning", "refused"]
    return f"{summary}\n\n{table(header, [[', '.join(names), *cells] for cells, names in groups.items()])}"
