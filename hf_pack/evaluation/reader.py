"""From a pack's hidden states to per-example results. Each chunk of logits is reduced or offloaded before the next."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from hf_pack.core.example import IGNORE, Task
from hf_pack.core.pack import Pack, on_device, starts_of
from hf_pack.core.row import pack_labels, targets_of
from hf_pack.evaluation.offload import Offloader
from hf_pack.evaluation.results import Keep, Result
from hf_pack.model.call import Call, Encoded
from hf_pack.model.chunked import token_losses
from hf_pack.model.losses import chunk_tokens, example_losses
from hf_pack.planning.stream import pack_in_order

ON_DEVICE_CHUNKS = 2  # `preprocess` needs whole examples; a longer one than this is put together on the host


class Reader:
    """Called from inside the model's forward. Leaves one `Result` per example in `results`."""

    def __init__(self, keep: Keep, smoothing: float) -> None:
        self.keep, self.smoothing = keep, smoothing
        self.results: list[Result] = []
        self._offloader = Offloader()

    def __call__(self, call: Call, encoded: Encoded) -> None:
        self._start(call.pack)
        if call.traits.task is Task.SEQUENCE:
            self._read_examples(encoded.states, call.labels, call.traits.problem_type)
        else:
            self._read_tokens(call, encoded)
        own = None if encoded.own_losses is None else encoded.own_losses.tolist()
        router = 0.0 if encoded.router_loss is None else float(encoded.router_loss)
        for position, result in enumerate(self.results):
            if result.targets:
                result.loss = (result.loss if own is None else own[position] * result.targets) + router * result.targets

    def read_custom(self, pack: Pack, output: Any, labels: torch.Tensor | None) -> None:
        """A custom module returns one row of `logits` per example, and their mean `loss`."""
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if not isinstance(logits, torch.Tensor) or len(logits) != len(pack):
            raise ValueError("A module that takes `pack` must return a dict with one row of 'logits' per example.")
        self._start(pack)
        self._keep_examples(logits, labels)
        if output.get("loss") is not None:
            for result, loss in zip(self.results, output["loss"].float().expand(len(pack)).tolist(), strict=True):
                result.targets, result.loss = 1, loss

    def _start(self, pack: Pack) -> None:
        self.results = [Result(own.index, own.input_ids, self.keep.labels(own, pack.task)) for own in pack.examples]
        if pack.task is not Task.CUSTOM:
            for result, example in zip(self.results, pack.examples, strict=True):
                result.targets = example.targets(pack.task)

    def _read_examples(self, logits: torch.Tensor, labels: torch.Tensor | None, problem_type: str | None) -> None:
        self._keep_examples(logits, labels)
        if labels is not None:
            losses = example_losses(logits, labels.to(logits.device), problem_type, self.smoothing)
            for result, loss in zip(self.results, losses.tolist(), strict=True):
                result.loss = loss

    def _keep_examples(self, logits: torch.Tensor, labels: torch.Tensor | None) -> None:
        scores = logits.float().cpu()
        for row, result in enumerate(self.results):
            result.predicted = scores[row : row + 1].numpy().copy()
            result.expected = None if result.labels is None else result.labels[None]
            if self.keep.logits:
                own = self._reduced((logits if self.keep.preprocess else scores)[row : row + 1])
                result.logits = self._preprocessed(own, None if labels is None else labels[row : row + 1])

    def _read_tokens(self, call: Call, encoded: Encoded) -> None:
        keep, pack, device = self.keep, call.pack, encoded.states.device
        labels, lengths = pack_labels(pack), pack.output_lengths
        targets = np.full(sum(lengths), IGNORE) if labels is None else targets_of(pack, labels)
        everywhere = labels is None or (keep.logits and not keep.supervised_only)
        computed = np.ones(len(targets), dtype=bool) if everywhere else targets != IGNORE
        counts = np.add.reduceat(computed, starts_of(lengths), dtype=np.int64).tolist()
        positions, targets = on_device(np.flatnonzero(computed), device), targets[computed]
        chunk, figures, start = chunk_tokens(call), [], 0
        for group in pack_in_order(range(len(pack)), counts.__getitem__, chunk):
            sizes = [counts[member] for member in group]
            total, kept = sum(sizes), None
            for offset in range(0, max(total, 1), chunk):
                span = slice(start + offset, start + min(offset + chunk, total))
                # The head cannot run on nothing, but an example without targets still needs logits of some shape.
                logits = encoded.logits(encoded.states[positions[span]] if total else encoded.states[:1])[:total]
                figures.append(self._figures(logits, targets[span]))
                if keep.logits:
                    stays = keep.preprocess is not None and total <= ON_DEVICE_CHUNKS * chunk
                    kept = self._collect(self._reduced(logits), kept, offset, total, stays)
                del logits
            if keep.logits:
                self._hand_out(kept, group, sizes)
            start += total
        self._offloader.wait()

        losses, nlls, predicted = (torch.cat(column).cpu().numpy() for column in zip(*figures, strict=True))
        for result, begin, count in zip(self.results, starts_of(counts), counts, strict=True):
            own = slice(begin, begin + count)
            scored = targets[own] != IGNORE
            result.loss, result.nll = (float(values[own][scored].sum(dtype=np.float64)) for values in (losses, nlls))
            if keep.predicted:
                result.predicted = predicted[own] if labels is None else predicted[own][scored]
                result.expected = None if labels is None else targets[own][scored]

    def _figures(self, logits: torch.Tensor, targets: np.ndarray) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Per row: the loss, the negative log-likelihood and the most likely class."""
        wanted = on_device(np.maximum(targets, 0), logits.device)
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        predicted = logits.argmax(-1) if self.keep.predicted else wanted
        return token_losses(log_probs, wanted, self.smoothing), token_losses(log_probs, wanted, 0.0), predicted

    def _reduced(self, logits: torch.Tensor) -> Any:
        if not self.keep.top_k:
            return logits.to(self.keep.dtype)
        values, ids = logits.topk(min(self.keep.top_k, logits.shape[-1]))
        return values.to(self.keep.dtype), ids

    def _collect(self, chunk: Any, kept: Any, offset: int, total: int, on_device: bool) -> Any:
        if kept is None:
            kept = tree_map(
                lambda t: t.new_empty((total, *t.shape[1:]), device=t.device if on_device else "cpu"), chunk
            )
        copy = (lambda source, whole: whole.copy_(source)) if on_device else self._offloader.copy
        tree_map(lambda source, whole: copy(source, whole[offset : offset + len(source)]), chunk, kept)
        return kept

    def _hand_out(self, kept: Any, group: list[int], sizes: list[int]) -> None:
        if self.keep.preprocess is not None:
            self._offloader.wait()
        for member, begin, size in zip(group, starts_of(sizes), sizes, strict=True):
            result, span = self.results[member], slice(begin, begin + size)
            result.logits = tree_map(lambda whole, span=span: whole[span][None], kept)
            if self.keep.preprocess is not None:
                device = (kept[0] if isinstance(kept, tuple) else kept).device
                labels = None if result.labels is None else torch.tensor(result.labels[None], device=device)
                result.logits = self._preprocessed(result.logits, labels)

    def _preprocessed(self, logits: Any, labels: torch.Tensor | None) -> Any:
        logits = logits if self.keep.preprocess is None else self.keep.preprocess(logits, labels)
        # Copied, because a small slice would keep the whole chunk alive.
        return tree_map_only(
            torch.Tensor,
            lambda t: t.to("cpu", torch.float32 if t.dtype == torch.bfloat16 else t.dtype, copy=True),
            logits,
        )
