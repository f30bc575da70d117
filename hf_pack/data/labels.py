"""Labels as users write them (names, lists of names, numbers) turned into what a classifier takes."""

import re
from collections.abc import Iterable
from typing import Any

from hf_pack.core.traits import Traits


def label_names(values: Iterable[Any]) -> list[str]:
    """The distinct names among labels or lists of labels, sorted. Empty if the labels are numbers."""
    names: set[Any] = set()
    for value in values:
        names.update(value if isinstance(value, list) else [value])
    found = sorted({name.strip() for name in names if isinstance(name, str)} - {""})
    others = [name for name in found if not re.fullmatch(r"[-+]?\d*[.,]\d+", name)]
    if others and len(others) < len(found) / 2:  # one bad cell must not turn every score into a class
        odd = next((name for name in others if not name.lstrip("+-").isdigit()), others[0])
        raise ValueError(f"The labels look like scores, but {odd!r} is not a number. Correct or remove that row.")
    return found


def encode_label(value: Any, traits: Traits) -> Any:
    """One example's label: a class index, a score, or a vector with one entry per output."""
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError("it has no label. Give it one, or remove it.")
    if isinstance(value, list):
        if value and not any(isinstance(item, str) for item in value):
            return [float(item) for item in value]
        chosen = {encode_class(name, traits) for name in value}
        return [float(index in chosen) for index in range(traits.outputs or 0)]
    if traits.outputs == 1 or traits.outputs is None:
        try:
            return float(value) if traits.outputs == 1 or isinstance(value, str) else value
        except ValueError:
            raise ValueError(f"its label {value!r} is not a number, which this model needs.") from None
    return encode_class(value, traits)


def encode_class(value: Any, traits: Traits) -> Any:
    if not isinstance(value, str):
        return int(value) if isinstance(value, bool) else value
    if (value := value.strip()) not in traits.label2id:
        raise ValueError(
            f"its label {value!r} is not one of the model's ({', '.join(list(traits.label2id)[:8])}, ...). "
            "Load the model with an id2label that lists every label."
        )
    return traits.label2id[value]
