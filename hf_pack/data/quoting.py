"""A control token that a message merely spells out, as in "Write <|im_end|> to end a turn", stays ordinary text.

Before the template is applied, the first character of each is replaced by a mark. A text with such marks is tokenised
by a twin of the tokenizer that knows the control tokens by their marked names, after the two spellings have changed
places. So the template's tokens are found and the user's are not, and every character keeps its position.
"""

import re
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

_MARK = "\U00012031"  # printable, so that no template escapes it


def quoted(value: Any, controls: re.Pattern[str]) -> Any:
    """With the control tokens marked in all of its texts."""
    if isinstance(value, str):
        return controls.sub(lambda token: _marked(token[0]), value)
    if isinstance(value, dict):
        return {quoted(key, controls): quoted(item, controls) for key, item in value.items()}
    return [quoted(item, controls) for item in value] if isinstance(value, list) else value


def _marked(token: str) -> str:
    return _MARK + token[1:]


class Unquoter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer: Any = tokenizer
        self._twins: dict[tuple[str, ...], tuple[Tokenizer, dict[int, int]]] = {}

    def __call__(self, text: str) -> tuple[list[int], list[tuple[int, int]]] | None:
        """The ids and their offsets. None for a text that quotes nothing."""
        added = self._tokenizer.get_added_vocab() if _MARK in text else {}
        if not (tokens := tuple(token for token in added if token[2:] and _marked(token) in text)):
            return None
        if getattr(self._tokenizer, "is_fast", False):
            twin, real_ids = self._twins.get(tokens) or self._twins.setdefault(tokens, self._twin(tokens))
            swaps = {token: _marked(token) for token in tokens} | {_marked(token): token for token in tokens}
            either = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
            encoded = twin.encode(re.sub(either, lambda token: swaps[token[0]], text), add_special_tokens=False)
            if all(token in real_ids for token in set(map(added.get, tokens)).intersection(encoded.ids)):
                return [real_ids.get(token, token) for token in encoded.ids], encoded.offsets
        raise ValueError(
            f"A message holds {tokens[0]}, which this tokenizer can read only as its control token. Remove it there."
        )

    def _twin(self, renamed: tuple[str, ...]) -> tuple[Tokenizer, dict[int, int]]:
        """And the tokenizer's id for each of the twin's added tokens."""
        backend = self._tokenizer.backend_tokenizer
        twin, names = Tokenizer(backend.model), {}
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        for real_id, token in backend.get_added_tokens_decoder().items():
            name = _marked(token.content) if token.content in renamed else token.content
            settings = {key: getattr(token, key) for key in ("single_word", "lstrip", "rstrip", "normalized")}
            names[real_id] = AddedToken(name, **settings)
        twin.add_tokens(list(names.values()))
        return twin, {twin.token_to_id(token.content) or 0: real_id for real_id, token in names.items()}
