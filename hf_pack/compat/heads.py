"""The losses of transformers' heads on a padded batch, with padding kept out and logits only at the targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers.utils import ModelOutput

from hf_pack.compat.calls import can_chunk_loss
from hf_pack.core.example import IGNORE, MAIN, Example, TokenSequence
from hf_pack.core.modes import running
from hf_pack.core.pack import Pack, on_device
from hf_pack.core.rows import Arguments, Rows
from hf_pack.core.traits import Traits
from hf_pack.model import families, fusing
from hf_pack.model.head import Head, Split, cross_entropy, default_chunk_tokens, map_chunks
from hf_pack.model.inputs import Call
from hf_pack.model.inspection import evaluating
from hf_pack.model.runner import Runner
from hf_pack.training.forward import Deferred, PackOutput

HIDDEN_SCORE = -1e4  # of a padded position, as the start or the end of a span


class _Habits(NamedTuple):
    """Of the stock loss, in which transformers' models differ. A script was tuned with them, so they are kept."""

    shifts: bool
    uses_count: bool  # it divides by `num_items_in_batch`


@dataclass
class ChunkedLoss:
    """A language model's output for a call with labels."""

    runner: Runner
    traits: Traits
    logits_are_read: bool = False  # then they are computed with the loss, and not a second time

    def __call__(self, given: Arguments) -> PackOutput | None:
        """None where the stock head and loss have to run."""
        if (
            self.logits_are_read
            or not can_chunk_loss(given, self.runner, self.traits.sight)
            or (habits := self._habits) is None
        ):
            return None
        model, device, targets = self.runner.model, given["input_ids"].device, given["labels"].cpu().numpy()
        if habits.shifts:
            targets = np.pad(targets[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE)
        if not len(positions := np.flatnonzero(targets != IGNORE)):
            return None
        inputs = {name: given[name] for name in given.keys() - {"labels", "num_items_in_batch", "return_dict"}}
        if self.traits.has_decoder and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = families.decoder_inputs(model, given["labels"])

        dummy = Pack([Example({MAIN: TokenSequence(np.zeros(1))})])
        call = Call(model, self.runner.stock, self.traits, pack=dummy, tensors={"input_ids": inputs["input_ids"]})
        split = Split(call.inventory, self.runner.stock)
        hidden, output = split.encode(inputs)
        traits, report = self.runner.verified(device)
        patches = fusing.fused_forms(model.get_output_embeddings()) if report.strategy.fused else []  # type: ignore[operator]
        head, flat = Head(split, call.head_arguments, patches, call.result(output)), hidden.flatten(0, 1)
        wanted, rows = on_device(targets.ravel()[positions], flat.device), flat[on_device(positions, flat.device)]

        def losses(chunk: torch.Tensor, span: slice) -> torch.Tensor:
            logits = head(chunk)
            return cross_entropy(logits, wanted[span].to(logits.device))

        def logits() -> torch.Tensor:
            self.logits_are_read = True
            return head(flat).unflatten(0, hidden.shape[:2])

        ones = torch.ones(len(rows), device=rows.device)
        total = map_chunks(losses, rows, default_chunk_tokens(device.type, traits.outputs), ones).sum()
        count = given.get("num_items_in_batch", len(rows)) if habits.uses_count else len(rows)
        loss = total / (count.to(total.device) if isinstance(count, torch.Tensor) else count)
        return PackOutput(loss=loss, **{**output, "logits": Deferred(logits, hidden, head)})

    @cached_property
    def _habits(self) -> _Habits | None:
        model = self.runner.model
        device = next(model.parameters()).device
        ids = (torch.arange(5, 12, device=device) % (self.traits.vocab_size or 12))[None]
        with running(), evaluating(model, device):
            try:
                output = self.runner.stock(input_ids=ids, labels=ids, num_items_in_batch=ids.new_tensor(100))
            except TypeError:
                output = self.runner.stock(input_ids=ids, labels=ids)
        torch.clear_autocast_cache()
        logits, loss, gaps = output["logits"][0].float(), output["loss"], {}
        labels = ids[0].to(logits.device)
        for shifts, scored in ((False, (logits, labels)), (True, (logits[:-1], labels[1:]))):
            each = F.cross_entropy(*scored, reduction="none")
            for uses_count, value in ((False, each.mean()), (True, each.sum() / 100)):
                gaps[_Habits(shifts, uses_count)] = abs(float(value) / float(loss) - 1)
        closest = min(gaps, key=gaps.__getitem__)
        return closest if gaps[closest] <= max(1e-4, 2 * torch.finfo(loss.dtype).eps) else None


def without_first_labels(given: Arguments, rows: Rows) -> Arguments:
    """Alone, an example's first token is no target. After left padding, the stock model predicts it from a pad."""
    labels = given["labels"]
    if not rows.starts.any():
        return given
    first = on_device(np.arange(labels.shape[1]) == rows.starts[:, None], labels.device)
    edited, items = labels.masked_fill(first, IGNORE), given.get("num_items_in_batch")
    if items is not None and int(items) in (int((labels[:, start:] != IGNORE).sum()) for start in (0, 1)):
        given = given | {"num_items_in_batch": items - (labels != edited)[:, 1:].sum()}  # it counted this batch alone
    return given | {"labels": edited}


def span_output(runner: Runner, given: Arguments, rows: Rows) -> ModelOutput | tuple[torch.Tensor, ...]:
    """A span's softmax covers its example's own tokens. The stock one covers the padding too."""
    starts, ends = given.pop("start_positions", None), given.pop("end_positions", None)
    output = runner.stock(**given | {"return_dict": True})
    real = on_device(rows.real, output["start_logits"].device)
    scores = {name: output[name].masked_fill(~real, HIDDEN_SCORE) for name in ("start_logits", "end_logits")}
    if starts is not None and ends is not None:
        total = _span_loss(scores["start_logits"], starts, real) + _span_loss(scores["end_logits"], ends, real)
        scores["loss"] = total / 2
    output = type(output)(**{**output, **scores})
    return output if given.get("return_dict", True) else output.to_tuple()


def _span_loss(logits: torch.Tensor, positions: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    positions = positions.to(logits.device).reshape(-1).clamp(min=0)
    inside = (positions < real.shape[1]) & real.gather(1, positions.clamp(max=real.shape[1] - 1)[:, None])[:, 0]
    return F.cross_entropy(logits.float(), positions.where(inside, IGNORE), ignore_index=IGNORE)
