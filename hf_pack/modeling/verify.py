"""Trust by checking: the fastest way of running a pack that gives what its examples give alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from hf_pack.example import Task, Traits
from hf_pack.kernels.check import check_gradients
from hf_pack.modeling import attention, families, varlen
from hf_pack.modeling.call import Call, Encoded, Layout, Strategy
from hf_pack.modeling.fallback import run_padded
from hf_pack.modeling.flat import run_flat
from hf_pack.modeling.losses import example_losses
from hf_pack.modeling.patches import Patch, patched
from hf_pack.modeling.probe import (
    labelled_batch,
    probe_call,
    probe_examples,
    rounding_noise,
    run_alone,
    shortened_settings,
)
from hf_pack.modeling.shortcuts import checkpoints_by_itself
from hf_pack.modeling.traits import loss_and_logits, text_config, untraced
from hf_pack.modeling.wiring import use_attention
from hf_pack.modes import autocast_dtype

NOISE_MARGIN = 4  # times the error that one rounding of the embeddings causes
SMALLEST_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Verification:
    """`error` is the largest difference in one position's output, relative to the typical size of the outputs."""

    exact: bool  # the way this model will run matches its examples run alone
    packed: bool  # False: it runs through the padded fallback
    kernel: str
    error: float
    tolerance: float
    reason: str | None = None  # why the fastest way was not taken
    strategy: Strategy = field(default=Strategy(), repr=False)

    def __str__(self) -> str:
        verdict = "matches" if self.exact else "DIFFERS FROM"
        line = f"{self.kernel}; {verdict} examples run alone (error {self.error:.1e}, tolerance {self.tolerance:.1e})"
        return line + (f"; {self.reason}" if self.reason else "")


def run(call: Call, strategy: Strategy) -> Encoded:
    return (run_flat if strategy.layout in (Layout.FUSED, Layout.ISOLATED) else run_padded)(call, strategy)


def verify(model: Any, forward: Callable[..., Any], traits: Traits, device: torch.device) -> Verification:
    """Leaves weights, gradients, modes and random state as they were."""
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) in families.ALWAYS_ALONE:
        strategy = Strategy(Layout.SINGLE, split_head=False)
        reason = "its attention depends on the length of the row"
        return Verification(True, False, _kernel(strategy, frozenset()), 0.0, 0.0, reason, strategy)
    call = probe_call(model, forward, traits, probe_examples(model, traits), device)
    kept = [Patch(config, "problem_type", traits.problem_type)] if hasattr(config, "__dict__") else []
    with untraced(model, device), patched(kept):
        try:
            with patched(shortened_settings(model)):
                return _first_exact(_Reference(call))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model itself cannot run with those settings
            return _first_exact(_Reference(call))


class _Reference:
    def __init__(self, call: Call) -> None:
        model, task = call.model, call.traits.task
        # One row of logits says little, so a classifier's last hidden states are compared too.
        self.layers = task is Task.SEQUENCE and _can_be_flat(call)
        self.call = call = replace(call, options={"output_hidden_states": True} if self.layers else {})
        modules = list(model.modules())
        eager = use_attention(modules, "eager") if any(attention.uses_interface(type(m)) for m in modules) else []
        step = _rounding_step(model, call.device)
        with patched(eager):  # SDPA ignores softcap in transformers 5.17
            self.outputs = self._alone()
            with patched(rounding_noise(model, step)):
                nudged = self._alone()
            self.own_loss = task is not Task.FEATURES and not self._has_usual_loss()
        config = text_config(model)
        experts = any(getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
        self._robust = experts and step > 1e-4  # in low precision, rounding sends the odd token to another expert
        self.tolerance = max(SMALLEST_TOLERANCE, 2 * step, NOISE_MARGIN * self._error(nudged))

    def check(self, strategy: Strategy) -> tuple[float, frozenset[str]]:
        if strategy.varlen:
            varlen.check_backward(self.call.device)
        if strategy.shortcuts:
            check_gradients(self.call.device)
        encoded = run(self.call, strategy)
        # In two chunks, which shows up a head that mixes positions.
        logits = torch.cat([encoded.logits(half) for half in encoded.states.tensor_split(2)])
        last = [encoded.layers[-1]] if self.layers and encoded.layers else []
        return self._error([logits, *last]), encoded.kernels

    def _alone(self) -> list[torch.Tensor]:
        outputs, task = run_alone(self.call), self.call.traits.task
        logits = [
            loss_and_logits(output)[1] if task is Task.SEQ2SEQ else self.call.result(output) for output in outputs
        ]
        rows = [torch.cat([own.reshape(1, -1) if task is Task.SEQUENCE else own[0] for own in logits])]
        return rows + ([torch.cat([output["hidden_states"][-1][0] for output in outputs])] if self.layers else [])

    def _error(self, outputs: list[torch.Tensor]) -> float:
        errors = []
        for got, wanted in zip(outputs, self.outputs, strict=True):
            if got.shape != wanted.shape:
                raise ValueError(f"the output has shape {tuple(got.shape)} instead of {tuple(wanted.shape)}")
            ordinary = wanted.float().abs() < 1e30  # some heads forbid tokens with -inf
            wanted = wanted.float().where(ordinary, 0.0)
            scale = wanted.square().mean().sqrt().clamp(min=1e-2 if len(wanted) == len(self.call.pack) else 1e-12)
            by_row = (got.float().where(ordinary, 0.0) - wanted).square().mean(-1).sqrt() / scale
            errors.append(by_row.quantile(0.7) if self._robust else by_row.max())
        return float(torch.stack(errors).max().nan_to_num(float("inf")))

    def _has_usual_loss(self) -> bool:
        """On a batch with every class in it, since class weights cancel out of a single example's mean."""
        call, traits = self.call, self.call.traits
        if "labels" not in call.parameters:
            return True
        inputs = labelled_batch(call)
        labels = inputs["labels"].clone()
        loss, logits = loss_and_logits(output := call.forward(**call.arguments(**inputs)))
        logits, labels = logits.float(), labels.to(logits.device)
        if traits.task is Task.SEQUENCE:
            usual = [example_losses(logits.reshape(len(labels), -1), labels, traits.problem_type, 0.0).mean()]
        else:
            usual = [F.cross_entropy(logits.flatten(0, 1), labels.flatten())]
            if traits.task is Task.CAUSAL:  # a few causal models leave the shift to the caller; a pack always shifts
                usual.append(F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
        tolerance = max(1e-4, 2 * torch.finfo(loss.dtype).eps)  # both come from the same logits
        router_loss = call.router_loss(output)
        loss = loss.float() - (0.0 if router_loss is None else router_loss)
        return any(torch.isclose(loss.to(value.device), value, rtol=tolerance, atol=tolerance) for value in usual)


def _first_exact(reference: _Reference) -> Verification:
    reason = "it computes a loss of its own" if reference.own_loss else None
    for strategy in _strategies(reference):
        error, kernels, failure = _attempt(reference, strategy)
        if failure is None:
            break
        reason = reason or f"{'the varlen kernel' if strategy.varlen else 'packing'} {failure}"
    call, packed = reference.call, strategy.layout in (Layout.FUSED, Layout.ISOLATED)
    reason = reason or (None if packed else "its attention cannot be isolated")
    reason = None if strategy.layout is Layout.ISOLATED else reason
    if failure is None and packed and not checkpoints_by_itself(call.model):
        with_shortcuts, _, objection = _attempt(reference, replace(strategy, shortcuts=True))
        if objection is None:
            strategy, error = replace(strategy, shortcuts=True), with_shortcuts
        else:
            reason = reason or f"fusing its layers {objection}"
    if failure is None and strategy.layout is Layout.FUSED and call.pack.sharing is not None and not call.routes:
        shares = _attempt(reference, replace(strategy, sharing=True))[2] is None
        strategy = replace(strategy, sharing=shares)
    return Verification(
        failure is None, packed, _kernel(strategy, kernels), error, reference.tolerance, reason, strategy
    )


def _attempt(reference: _Reference, strategy: Strategy) -> tuple[float, frozenset[str], str | None]:
    try:
        error, kernels = reference.check(strategy)
    except torch.OutOfMemoryError:
        raise
    except Exception as problem:
        return float("inf"), frozenset(), f"raised {type(problem).__name__}: {str(problem).partition(chr(10))[0][:100]}"
    return error, kernels, None if error <= reference.tolerance else f"changed the output by {error:.1e}"


def _can_be_flat(call: Call) -> bool:
    if not isinstance(call.model, PreTrainedModel):
        return False
    return call.traits.task is Task.SEQ2SEQ or not getattr(call.model.config, "is_encoder_decoder", False)


def _strategies(reference: _Reference) -> Iterator[Strategy]:
    call, task = reference.call, reference.call.traits.task
    splits = [True, False] if isinstance(call.model, PreTrainedModel) and task is not Task.FEATURES else [False]
    if _can_be_flat(call) and not reference.own_loss:
        for split_head in [True] if task is Task.SEQUENCE else splits:
            for use_varlen in [True, False] if varlen.runs_on(call.device) else [False]:
                if attends_through_interface(call.model):
                    yield Strategy(Layout.FUSED, use_varlen, split_head)
            if task is not Task.SEQ2SEQ:
                yield Strategy(Layout.ISOLATED, split_head=split_head)
    for layout in (Layout.PADDED, Layout.SINGLE):
        for split_head in [False] if task is Task.SEQUENCE or reference.own_loss else splits:
            yield Strategy(layout, split_head=split_head, own_loss=reference.own_loss)


def attends_through_interface(model: Any) -> bool:
    kinds = {type(module) for module in model.modules()}
    return any(map(attention.uses_interface, kinds)) or not any(map(families.is_attention, kinds))


def _kernel(strategy: Strategy, used: frozenset[str]) -> str:
    if strategy.layout is Layout.FUSED:
        names = {"varlen": "varlen attention", "sdpa": "SDPA per example", "eager": "eager attention per example"}
        return " + ".join(names.get(name, name) for name in sorted(used, reverse=True)) or "flat"
    return {
        Layout.ISOLATED: "the model's attention per example",
        Layout.PADDED: "padded fallback",
        Layout.SINGLE: "padded fallback, one example per pass",
    }[strategy.layout]


def _rounding_step(model: Any, device: torch.device) -> float:
    """The relative precision of the coarsest arithmetic in use."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    dtypes |= {vars(module).get("compute_dtype") or torch.float32 for module in model.modules()}
    dtypes.add(autocast_dtype(device) or torch.float64)
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # TF32 has its mantissa
    if any(getattr(module, "state", None).__class__.__name__ == "MatmulLtState" for module in model.modules()):
        dtypes.add(torch.bfloat16)  # bitsandbytes' int8 matmul quantises activations about this finely
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)
