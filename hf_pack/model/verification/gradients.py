"""Whether a way of running teaches the model what its examples teach alone.

The loss and the gradient are compared in training mode with dropout off. The gradient is taken for stand-ins of the
earliest trained weights, which depends on the backward of every later layer and leaves the real ones untouched.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from hf_pack.core.example import IGNORE
from hf_pack.core.modes import inner_backward
from hf_pack.core.pack import on_device
from hf_pack.core.patches import Patch, patched
from hf_pack.model.families import is_for_media
from hf_pack.model.features import as_leaves
from hf_pack.model.inputs import Call
from hf_pack.model.recompute import layers_sharing_keys, without_checkpointing
from hf_pack.model.states import States
from hf_pack.model.verification.baseline import (
    LARGEST_TOLERANCE,
    NOISE_MARGIN,
    Baseline,
    is_plain,
    logits_alone,
    probe_call,
    rounding_noise,
    run_alone,
    swapping,
    without_randomness,
)

COMPARED_WEIGHTS = 2**24
OVER_OUTPUTS = 3  # a gradient may be off by this many times the outputs' tolerance before its own noise is measured
IN_HALF_PRECISION = 0.35  # or by this much: where attention is sharp, one draw of that noise says little about another
SMALL_GRADIENT = 0.05  # of the largest tensor's; the error in a smaller one is measured against that


class _Gradients(NamedTuple):
    loss: float
    gradients: list[torch.Tensor]


def raised(problem: Exception) -> str:
    return f"raised {type(problem).__name__}: {str(problem).partition(chr(10))[0][:100]}"


class GradientCheck:
    """What the last two examples of the probe teach alone."""

    def __init__(self, call: Call, baseline: Baseline, suspect: bool, untested: str | None) -> None:
        """A `suspect` model is known to do something that can spoil only its gradient.

        `untested` says why the gradient cannot be taken, if it cannot.
        """
        self._floor = IN_HALF_PRECISION if baseline.dtype.itemsize < 4 and not suspect else 0.0
        self._call = probe_call(
            call.model, call.forward, call.traits, examples=list(call.pack.examples[-2:]), device=call.device
        )
        self._call.features = call.features and as_leaves(call.features)
        self._baseline = baseline
        self._model = call.model
        self._untested = untested
        try:
            self._wanted = _Gradients(0.0, []) if self._untested else self._alone([])
        except Exception as problem:
            self._untested = f"as the model alone {raised(problem)}"

    def compare(self, run: Callable[[Call], States]) -> tuple[str | None, str | None]:
        """How `run` fails, if it does; and why there is no telling, if there is none."""
        if self._untested:
            return None, self._untested
        try:
            error = self._error(self._gradients(lambda: self._loss(run(replace(self._call))), []))
        except torch.OutOfMemoryError:
            return None, "for lack of memory"
        except Exception as problem:
            return f"{raised(problem)} in training mode", None
        if error <= self._floor or (error <= LARGEST_TOLERANCE and self._baseline.allows(error, OVER_OUTPUTS)):
            return None, None
        if self._noise > LARGEST_TOLERANCE / NOISE_MARGIN:
            return None, "which rounding or chance changes too much in this model"
        return None if error <= NOISE_MARGIN * self._noise else f"changed the gradient by {error:.1e}", None

    @cached_property
    def _noise(self) -> float:
        return self._error(self._alone(rounding_noise(self._model, torch.finfo(self._baseline.dtype).eps)))

    def _alone(self, patches: list[Patch]) -> _Gradients:
        call = self._call

        def loss() -> torch.Tensor:
            states = call.states(logits_alone(call, run_alone(call)))
            if call.traits.pooled or not call.pack.targets:
                return self._loss(states)
            labels = on_device(states.labels, states.device).roll(-1 if call.traits.causal else 0)
            return F.cross_entropy(states.values.float(), labels, ignore_index=IGNORE)

        plain = without_checkpointing(layers_sharing_keys(call.inventory))  # or their keys may get no gradient
        return self._gradients(loss, self._baseline.patches + plain + patches)

    def _loss(self, states: States) -> torch.Tensor:
        if states.pack.targets and not states.traits.pooled:
            return -states.token_log_probs().sum() / states.pack.targets
        wanted = torch.arange(states.values.numel(), device=states.device).cos().view_as(states.values)
        return F.mse_loss(states.values.float(), wanted.float())

    def _gradients(self, loss_of: Callable[[], torch.Tensor], patches: list[Patch]) -> _Gradients:
        features = [seen.rows for seen in self._call.features.seen.values()] if self._call.features else []
        for rows in features:
            rows.grad = None
        with inner_backward(), _training(self._model, patches) as stand_ins:
            weights = stand_ins + features
            loss = loss_of()
            if loss.requires_grad:
                with torch.autocast(loss.device.type, enabled=False):
                    loss.backward()
        torch.clear_autocast_cache()
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        return _Gradients(loss.item(), gradients)

    def _error(self, got: _Gradients) -> float:
        """In half precision, rounding alone can send a token to another expert, so the middle tensor decides."""
        pairs = list(zip(got.gradients, self._wanted.gradients, strict=True))
        errors = [abs(got.loss - self._wanted.loss) / max(abs(self._wanted.loss), 1.0)]
        if pairs:
            sizes = torch.stack([wanted.float().norm().cpu() for _, wanted in pairs])
            gaps = torch.stack([(gradient.float() - wanted.float()).norm().cpu() for gradient, wanted in pairs])
            shares = gaps / sizes.clamp(min=max(float(SMALL_GRADIENT * sizes.max()), 1e-30))
            coarse = self._baseline.dtype.itemsize < 4 and (sizes > 0).any()
            errors.append(float(shares[sizes > 0].median() if coarse else shares.max()))
        return max(error if error == error else inf for error in errors)


@contextmanager
def _training(model: nn.Module, patches: list[Patch]) -> Iterator[list[torch.Tensor]]:
    """Only the yielded stand-ins get gradients."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    stand_ins: dict[torch.Tensor, torch.Tensor] = {}
    left = COMPARED_WEIGHTS
    of_text = [parameter for name, parameter in model.named_parameters() if not is_for_media(name)]
    for parameter in filter(is_plain, [one for one in of_text if one.requires_grad] or of_text):
        if parameter.numel() <= left:
            stand_ins[parameter] = nn.Parameter(parameter.detach())
            left -= parameter.numel()
    with ExitStack() as stack, patched(swapping(model, "_parameters", stand_ins) + without_randomness(model) + patches):
        for parameter in trained:
            stack.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)
        yield list(stand_ins.values())
