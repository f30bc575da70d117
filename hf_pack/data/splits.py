"""The splits that a name speaks of, by its words, as on the Hub."""

import re

_WORDS = {
    "train": re.compile("train(ing|set)?"),
    "validation": re.compile("(validation|valid|val|dev)(set)?"),
    "test": re.compile("test(ing|set|a|b)?|eval(uation)?"),
}


def splits_named_by(name: str) -> list[str]:
    """Held-out ones first, because to leave data out of training is the lesser mistake."""
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return [split for split in ("validation", "test", "train") if any(map(_WORDS[split].fullmatch, words))]
