"""GRPO's and RLOO's micro-batches, rearranged within an update so that the answers to a prompt share one call.

TRL scatters a prompt's answers over the micro-batches, each of which would then compute the prompt again:

    TRL's      [a1 b2] [b1 a2]
    as run     [a1 a2] [b1 b2]

The gradient is the same if the loss is a sum over answers. What TRL logs, such as the entropy, is a mean of each
micro-batch's mean. So after the last one, TRL's loss is applied to its own micro-batches too, without the model, on
the log-probabilities that were computed. That also shows whether the loss was such a sum.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from hf_pack.compat.calls import Backbone
from hf_pack.core.hooks import declared_by
from hf_pack.core.patches import Forward, Patch, patched

MicroBatch = dict[str, Any]

_SCORES = "_get_per_token_logps_and_entropies"
_OF_THE_LOSS = ("_compute_loss", _SCORES, "get_gamma_weights", "get_off_policy_mask")
_ON_A_MICRO_BATCH = ("training_step", "_prepare_inputs", *_OF_THE_LOSS)
SAMPLERS = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")
_SUMS_OVER_ANSWERS = ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo")


def keep_groups_together(trainer: Any, backbone: Callable[[], Backbone | None]) -> None:
    samples = any(kind.__module__ in SAMPLERS for kind in type(trainer).__mro__)
    if samples and not isinstance(trainer.compute_loss, RegroupedLoss):
        trainer.compute_loss = RegroupedLoss(trainer, backbone)


class RegroupedLoss:
    """A trainer's `compute_loss`."""

    def __init__(self, trainer: Any, backbone: Callable[[], Backbone | None]) -> None:
        self._trainer, self._stock, self._backbone = trainer, trainer.compute_loss, backbone
        self._update: int | None = None
        self._first_step = 0  # of that update, in micro-batches
        self._window: _Window | None = None
        self._warned = False

    def __call__(self, model: nn.Module, inputs: MicroBatch, *args: Any, **kwargs: Any) -> torch.Tensor:
        def loss(batch: MicroBatch) -> torch.Tensor:
            return self._stock(model, batch, *args, **kwargs)

        if not self._trainer.model.training:
            return loss(inputs)
        if self._window is None or not self._window.goes_on_with(inputs):
            batches = self._ahead(inputs)
            self._window = _Window(self._trainer, batches) if batches and self._may_regroup(len(batches)) else None
        return loss(inputs) if self._window is None else self._window.next_loss(loss)

    def _ahead(self, inputs: MicroBatch) -> list[MicroBatch]:
        """This micro-batch, and those after it that are sampled already and belong to the same update."""
        trainer, step = self._trainer, self._trainer._step
        if self._update != trainer.state.global_step:
            begun = step % trainer.args.gradient_accumulation_steps if self._update is None else 0
            self._update, self._first_step = trainer.state.global_step, step - begun
        left = trainer.current_gradient_accumulation_steps - (step - self._first_step)
        batches = (trainer._buffered_inputs or [])[step % trainer.args.steps_per_generation :][: max(left, 0)]
        return batches if batches and batches[0] is inputs else []

    def _may_regroup(self, batches: int) -> bool:
        """From the settings alone, so that all ranks agree."""
        if (backbone := self._backbone()) is None:
            return False
        if backbone.adds_noise():
            why = "each answer has dropout of its own on its prompt. Set disable_dropout=True to share it"
        elif batches == 1 or declared_by(self._trainer):
            return False
        elif (what := self._coupling()) is None:
            return True
        else:
            why = f"{what}, so each micro-batch computes the prompts of its answers. Larger micro-batches share more"
        if not self._warned:
            self._warned = True
            warnings.warn(f"hf_pack: {why}.", stacklevel=2)
        return False

    def _coupling(self) -> str | None:
        """What makes the loss depend on which answers share a micro-batch."""
        trainer = self._trainer
        methods = [self._stock, *(getattr(trainer, name) for name in _ON_A_MICRO_BATCH if hasattr(trainer, name))]
        is_trls = trainer.compute_loss is self and all(getattr(one, "__module__", "") in SAMPLERS for one in methods)
        if not is_trls and declared_by(trainer) is None:
            return "code of yours sees the trainer's micro-batches, and has not set couples_examples = False on it"
        settings = {
            f"loss_type={(kind := getattr(trainer, 'loss_type', 'dapo'))!r}": kind not in _SUMS_OVER_ANSWERS,
            "top_entropy_quantile": getattr(trainer, "top_entropy_quantile", 1.0) < 1.0,
            "the entropy bonus": getattr(trainer, "_entropy_bonus_enabled", False),
            "the router's loss": trainer.aux_loss_enabled,
        }
        return next((f"{name} depends on the micro-batch" for name, couples in settings.items() if couples), None)


class _Window:
    """Micro-batches of one update. Their rows are numbered through, in TRL's order."""

    def __init__(self, trainer: Any, batches: list[MicroBatch]) -> None:
        self._trainer, self._batches, self._size = trainer, batches, len(batches[0]["prompt_ids"])
        self._order = _grouped(batches)
        self._scores: dict[int, list[torch.Tensor]] = {}  # for each row, its log-probabilities and entropies
        self._losses: list[torch.Tensor] = []

    def goes_on_with(self, inputs: MicroBatch) -> bool:
        return len(self._losses) < len(self._batches) and inputs is self._batches[len(self._losses)]

    def next_loss(self, loss_of: Callable[[MicroBatch], torch.Tensor]) -> torch.Tensor:
        trainer, at = self._trainer, len(self._losses)
        rows = self._order[at * self._size :][: self._size]
        unlogged = Patch(trainer, "_metrics", defaultdict(lambda: defaultdict(list)))
        with patched([unlogged, Patch(trainer, _SCORES, partial(self._noting, getattr(trainer, _SCORES), rows))]):
            loss = loss_of(self._batch(rows, at))
        self._losses.append(loss.detach())
        if len(self._losses) == len(self._batches):
            self._log_as_trl_would(loss_of)
        return loss

    def _batch(self, rows: list[int], at: int) -> MicroBatch:
        if rows == list(range(at * self._size, (at + 1) * self._size)):
            return self._batches[at]

        def column(name: str) -> torch.Tensor:
            values = [self._batches[row // self._size][name][row % self._size] for row in rows]
            return pad_sequence(values, batch_first=True) if values[0].ndim else torch.stack(values)

        return {name: column(name) if _is_by_row(value) else value for name, value in self._batches[at].items()}

    def _noting(self, scores: Forward, rows: list[int], /, *args: Any, **kwargs: Any) -> Any:
        log_probs, entropies, *_ = result = scores(*args, **kwargs)
        self._scores |= {row: [log_probs[at].detach(), entropies[at].detach()] for at, row in enumerate(rows)}
        return result

    def _noted(self, at: int, /, *args: Any, **kwargs: Any) -> tuple[torch.Tensor | None, ...]:
        width = self._batches[at]["completion_ids"].shape[1]
        rows = [self._scores[row] for row in range(at * self._size, (at + 1) * self._size)]
        parts = ([F.pad(values, (0, width - len(values))) for values in part] for part in zip(*rows, strict=True))
        return *map(torch.stack, parts), None

    @torch.no_grad()
    def _log_as_trl_would(self, loss_of: Callable[[MicroBatch], torch.Tensor]) -> None:
        losses = []
        for at, batch in enumerate(self._batches):
            with patched([Patch(self._trainer, _SCORES, partial(self._noted, at))]):
                losses.append(loss_of(batch))
        theirs, ours = torch.stack(losses).float(), torch.stack(self._losses).float()
        size = theirs.abs().sum() + ours.abs().sum() + max(batch["advantages"].abs().max() for batch in self._batches)
        if (theirs.sum() - ours.sum()).abs() > 1e-4 * size + 1e-6:
            raise RuntimeError(
                "This trainer's loss depends on which answers share a micro-batch, and enable_packing has rearranged "
                "them. No update was made from that. Set couples_examples = True on the trainer."
            )


def _grouped(batches: list[MicroBatch]) -> list[int]:
    """The rows by prompt, whole groups first. A batch with more than tensors, such as images, stays as it is."""
    prompts = [row.tobytes() for batch in batches for row in batch["prompt_ids"].cpu().numpy()]
    values = [value for value in batches[0].values() if value is not None]
    size = len(batches[0]["prompt_ids"])
    if not all(isinstance(value, torch.Tensor) and value.shape[:1] in ((), (size,)) for value in values):
        return list(range(len(prompts)))
    answers = Counter(prompts)
    return sorted(range(len(prompts)), key=lambda row: (-answers[prompts[row]], prompts[row]))


def _is_by_row(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
