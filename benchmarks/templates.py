"""What becomes of each kind of conversation on each of TRL's chat templates. It needs no data and times nothing."""

from collections import defaultdict
from typing import Any

from benchmarks.chats import CONVERSATIONS, corpus_of, tokenizer_for, trl_templates
from benchmarks.markdown import stored, table
from hf_pack.data.causal import stop_tokens
from hf_pack.data.records import Note, warnings_of


def measure() -> list[dict[str, Any]]:
    return [row(name, source) for name, source in trl_templates().items() if not name.endswith("_training")]


def row(name: str, source: str) -> dict[str, Any]:
    tokenizer = tokenizer_for(source, eos="EOS")
    found: dict[str, list[str]] = {"stops": [], "rewritten": [], "separated": [], "refused": []}
    for kind, record in CONVERSATIONS.items():
        try:
            corpus = corpus_of([record], tokenizer)
        except ValueError:
            found["refused"].append(kind)
            continue
        assert corpus.spec.encoder is not None
        found["stops"] = list(stop_tokens(corpus.spec.encoder))
        if warned := warnings_of(corpus.notes):
            raise AssertionError(f"On {name}, the conversation {kind!r} is not trained as written: {warned[0]}.")
        found["rewritten"] += [kind] * bool({Note.REWRITTEN, Note.CALLS_IN_TURN} & set(corpus.notes))
        found["separated"] += [kind] * (Note.SEPARATED in corpus.notes)
    return {"template": name} | found


def templates() -> str:
    rows = stored("templates")["results"]
    groups = defaultdict(list)
    for own in rows:
        stops = " ".join(f"`{stop}`".replace("|", "\\|") for stop in own["stops"])
        groups[stops, *(", ".join(own[name]) for name in ("rewritten", "separated", "refused"))].append(own["template"])
    summary = (
        f"{len(rows)} templates and {len(CONVERSATIONS)} kinds of conversation: "
        f"{sum(len(own['refused']) for own in rows)} refusals."
    )
    header = ["templates", "stop tokens", "rewritten", "a sequence for each reply", "refused"]
    return f"{summary}\n\n{table(header, [[', '.join(names), *cells] for cells, names in groups.items()])}"
