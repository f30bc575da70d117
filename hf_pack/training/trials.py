"""What a loss that somebody else wrote does with a few real examples. Nothing of the run is disturbed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from hf_pack.core.example import Example
from hf_pack.core.machine import gather
from hf_pack.core.modes import inner_backward, patched, without_gradient_hooks
from hf_pack.core.pack import Batch, Passes
from hf_pack.model.inspection import evaluating, is_sharded
from hf_pack.model.runner import runners_in
from hf_pack.model.verification.baseline import without_randomness
from hf_pack.training.packer import Packer

TRIED_EXAMPLES = 6
SMALLEST_GAP, LARGEST_GAP = 2e-5, 0.005  # relative to the loss; between them, what rounding calls for
GRADIENT_GAP = 10  # times that

Total = Callable[[Batch], torch.Tensor]  # the loss of a batch, summed and not averaged


def couples(model: nn.Module, total: Total, examples: Sequence[Example], packer: Packer, passes: Passes | None) -> bool:
    """Whether examples have another loss together than alone, or send another gradient into the backbone.

    The value alone says little: a new head gives every class the same loss, however the classes are weighted.
    """
    examples, sharded = _varied(examples, packer.schema.traits.classifies), is_sharded(model)
    if sharded:  # every rank must make the same calls, and a backward pass would reduce gradients
        examples = (examples * TRIED_EXAMPLES)[:TRIED_EXAMPLES]
    try:
        return _differs(model, total, examples, packer, passes)
    except torch.OutOfMemoryError:
        if sharded:
            raise
    return _differs(model, total, examples[:2], packer, passes)


def _differs(model: nn.Module, total: Total, examples: list[Example], packer: Packer, passes: Passes | None) -> bool:
    sharded = is_sharded(model)
    batches = [packer.batch(members) for members in (examples, *([example] for example in examples))]
    batches[0]["pack"].passes = passes
    with _undisturbed(model), nullcontext() if sharded else inner_backward():
        (together, pulls), *alone = (_value_and_pulls(total, batch) for batch in batches)
    gap, apart = _gap(model), torch.cat([sizes for _, sizes in alone]).sort(descending=True).values
    differs = not abs(together - sum(value for value, _ in alone)) <= gap * sum(abs(value) for value, _ in alone) + 1e-6
    count = min(len(pulls), len(apart))  # the rest is padding
    differs |= not (pulls[:count] - apart[:count]).norm() <= GRADIENT_GAP * gap * apart.norm()
    return any(gather(differs)) if sharded else differs


def notices_passes(model: nn.Module, total: Total, examples: Sequence[Example], packer: Packer, passes: Passes) -> bool:
    """Whether the loss changes when the backbone runs example by example, as it does if it reads a layer by a hook."""
    plain, divided = packer.batch(examples), packer.batch(examples)
    divided["pack"].passes = passes
    with _undisturbed(model):
        wanted = float(total(plain))
        try:
            return abs(float(total(divided)) - wanted) > GRADIENT_GAP * _gap(model) * max(abs(wanted), 1.0)
        except (RuntimeError, IndexError, ValueError):
            return True


def _varied(examples: Sequence[Example], classes: bool) -> list[Example]:
    """Short ones, and first one for each label, or for each of the `classes` that tokens are tagged with."""
    by_length = sorted(examples, key=lambda example: example.tokens)
    firsts = {
        label: example
        for example in reversed(by_length)
        for label in (
            np.unique(example.labels).tolist()
            if classes and example.label is None and example.labels is not None
            else [str(example.label)]
        )
    }
    chosen = list(dict.fromkeys([*firsts.values(), *by_length]))[:TRIED_EXAMPLES]
    return [replace(example, weight=1.0) for example in chosen]


def _value_and_pulls(total: Total, batch: Batch) -> tuple[float, torch.Tensor]:
    """The pulls are the sizes of the gradient at each row of the backbone's outputs, largest first."""
    outputs = batch["pack"].watched = list[torch.Tensor]()
    loss, sizes = total(batch), [torch.zeros(0)]
    if loss.requires_grad and outputs:
        grads = torch.autograd.grad(loss, outputs, allow_unused=True)
        sizes += [grad.float().norm(dim=-1).flatten().cpu() for grad in grads if grad is not None]
    return float(loss.detach()), torch.cat(sizes).sort(descending=True).values


def _gap(model: nn.Module) -> float:
    rounding = max((runner.last.tolerance / 10 for runner in runners_in(model) if runner.last), default=0.0)
    return min(LARGEST_GAP, max(SMALLEST_GAP, rounding))


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    parameters = list(model.parameters())
    gradients = [parameter.grad for parameter in parameters]
    with (
        evaluating(model, parameters[0].device),
        patched(without_randomness(model)),
        without_gradient_hooks(parameters),
    ):
        try:
            for parameter in parameters:  # a loss may run backward by itself
                parameter.grad = None
            yield
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            torch.clear_autocast_cache()
