"""A language model's loss on a padded batch, from chunks of logits at the targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import LOSS_MAPPING

from hf_pack.compat.rows import has_values
from hf_pack.core.example import IGNORE, Example, TokenSequence
from hf_pack.core.pack import Pack, on_device
from hf_pack.core.traits import Traits
from hf_pack.model import families, fusing
from hf_pack.model.call import Call
from hf_pack.model.chunked import cross_entropy, default_chunk_tokens, map_chunks
from hf_pack.model.head import Head, Split
from hf_pack.model.inspection import evaluating
from hf_pack.model.patches import Patch, patched, running
from hf_pack.model.runner import Runner
from hf_pack.training.outputs import Deferred, PackOutput

_FOR_THE_BACKBONE = {
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "use_cache",
    "output_hidden_states",
}
_FOR_THE_DECODER = {"decoder_input_ids", "decoder_attention_mask"}


class _Habits(NamedTuple):
    """Of the stock loss. A script was tuned with them, so they are kept."""

    shifts: bool
    uses_count: bool  # it divides by `num_items_in_batch`


@dataclass
class ChunkedLoss:
    runner: Runner
    traits: Traits
    logits_are_read: bool = False  # then they are computed with the loss, and not a second time

    def __call__(self, given: dict[str, Any]) -> PackOutput | None:
        """None where the stock head and loss have to run."""
        inputs, model = dict(given), self.runner.model
        labels, items = inputs.pop("labels"), inputs.pop("num_items_in_batch", None)
        as_dict = inputs.pop("return_dict", getattr(model.config, "return_dict", True))
        if vars(model).get("_loss_function") not in (None, *LOSS_MAPPING.values()):
            return None
        if self.logits_are_read or not as_dict or not has_values(labels) or labels.ndim != 2:
            return None
        if {name for name, value in inputs.items() if value is not False} - _FOR_THE_BACKBONE - _FOR_THE_DECODER:
            return None
        device, pack = inputs["input_ids"].device, Pack([Example({"": TokenSequence(np.zeros(1))})])
        call = Call(model, self.runner.stock, self.traits, pack, {"input_ids": inputs["input_ids"]})
        if call.routes or call.inventory.shards:
            return None
        with patched([Patch(self.runner, "announces", False)]):
            traits, report = self.runner.verified(device)
        if not (report.exact and report.strategy.split_head) or (habits := self._habits) is None:
            return None
        targets = labels.cpu().numpy()
        targets = np.pad(targets[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE) if habits.shifts else targets
        if not len(positions := np.flatnonzero(targets != IGNORE)):
            return None
        if self.traits.has_decoder and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = families.decoder_inputs(model, labels)

        split = Split(call.inventory, self.runner.stock)
        hidden, output = split.encode(inputs)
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
        count = items if items is not None and habits.uses_count else len(rows)
        loss = total / (count.to(total.device) if isinstance(count, torch.Tensor) else count)
        return PackOutput(loss=loss, **{**output, "logits": Deferred(logits, hidden, head)})

    @cached_property
    def _habits(self) -> _Habits | None:
        model = self.runner.model
        device = next(model.parameters()).device
        ids = (torch.arange(5, 12, device=device) % (self.traits.vocab_size or 12))[None]
        counted = {"num_items_in_batch": torch.tensor(100, device=device)}
        with running(), evaluating(model, device):
            try:
                output = self.runner.stock(input_ids=ids, labels=ids, **counted)
            except TypeError:
                output = self.runner.stock(input_ids=ids, labels=ids)
        torch.clear_autocast_cache()
        logits, loss = output["logits"][0].float(), output["loss"]
        gaps = {}
        for shifts in (False, True):
            each = F.cross_entropy(
                logits[: len(logits) - shifts], ids[0, int(shifts) :].to(logits.device), reduction="none"
            )
            for uses_count, value in ((False, each.mean()), (True, each.sum() / 100)):
                gaps[_Habits(shifts, uses_count)] = abs(float(value) / float(loss) - 1)
        closest = min(gaps, key=gaps.__getitem__)
        return closest if gaps[closest] <= max(1e-4, 2 * torch.finfo(loss.dtype).eps) else None
