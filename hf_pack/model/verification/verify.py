"""Trust by checking: the fastest way of running a pack that gives what its examples give alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_pack.attention import interface as attention
from hf_pack.attention import varlen
from hf_pack.attention.check import check_kernel
from hf_pack.core.example import Task, Traits
from hf_pack.fused.check import check_gradients
from hf_pack.model import families
from hf_pack.model.bounds import CheckedIndices
from hf_pack.model.call import Call, Encoded, Layout, Strategy
from hf_pack.model.fallback import run_padded
from hf_pack.model.flat import run_flat
from hf_pack.model.fusing import checkpoints_by_itself
from hf_pack.model.inspection import untraced
from hf_pack.model.patches import Patch, patched
from hf_pack.model.verification.probe import probe_call, probe_examples, shortened_settings
from hf_pack.model.verification.reference import Attention, Reference, attending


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
    finite: bool = field(default=True, repr=False)  # False: there was nothing to compare with
    compared: bool = field(default=True, repr=False)  # False: every example does run alone, so nothing needed to be
    untested: str | None = None

    def __str__(self) -> str:
        if not self.finite:
            return f"CANNOT BE VERIFIED: {self.reason}"
        if not self.compared:
            return f"{self.kernel}; nothing compared, since every example does run alone; {self.reason}"
        verdict = "matches" if self.exact else "DIFFERS FROM"
        line = f"{self.kernel}; {verdict} examples run alone (error {self.error:.1e}, tolerance {self.tolerance:.1e})"
        return "; ".join(filter(None, [line, self.reason, self.untested and f"NOT TESTED: {self.untested}"]))


def run(call: Call, strategy: Strategy) -> Encoded:
    return (run_flat if strategy.layout in (Layout.FUSED, Layout.ISOLATED) else run_padded)(call, strategy)


def verify(model: Any, forward: Callable[..., Any], traits: Traits, device: torch.device) -> Verification:
    """Leaves weights, gradients, modes and random state as they were."""
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) in families.ALWAYS_ALONE:
        strategy = Strategy(Layout.SINGLE, split_head=False)
        reason = "its attention depends on the length of the row"
        return Verification(True, False, _kernel(strategy, frozenset()), 0.0, 0.0, reason, strategy, compared=False)
    call = probe_call(model, forward, traits, probe_examples(model, traits), device)
    if traits.task is Task.SEQUENCE and _can_be_flat(call):  # one row of logits says little
        call.options["output_hidden_states"] = True
    kept = [Patch(config, "problem_type", traits.problem_type)] if hasattr(config, "__dict__") else []
    narrowed = shortened_settings(model)
    with untraced(model, device), patched(kept), CheckedIndices():
        try:
            with patched(narrowed):
                return _first_exact(_Judge(call))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model itself cannot run with those settings
            if not narrowed:
                raise
            names = ", ".join(sorted({patch.attribute for patch in narrowed}))
            untested = f"examples longer than its {names}, as narrowing that raised {type(error).__name__}"
            return replace(_first_exact(_Judge(call)), untested=untested)


class _Outcome(NamedTuple):
    failure: str | None
    reference: Reference
    error: float = inf
    kernels: frozenset[str] = frozenset()


class _Judge:
    """Runs the probe in one way after another."""

    def __init__(self, call: Call) -> None:
        self.call, self._attending = call, attending(call.model)
        try:
            first = Reference(call, Attention.PRECISE)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # its attention uses the product in some other way than for a softmax
            first = Reference(call, Attention.EAGER)
        self._references = dict.fromkeys([Attention.PRECISE] if self._attending else Attention, first)
        usable = first if first.finite else self._reference(Attention.OWN)
        self.own_loss = usable.finite and call.traits.task is not Task.FEATURES and not usable.has_usual_loss()

    def attempt(self, strategy: Strategy) -> _Outcome:
        try:
            outputs, kernels = self._run(strategy)
            fused = Attention.EAGER if "eager" in kernels else Attention.PRECISE
            reference = self._reference(fused if strategy.layout is Layout.FUSED else Attention.OWN)
            error = reference.error(outputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:
            failure = f"raised {type(problem).__name__}: {str(problem).partition(chr(10))[0][:100]}"
            return _Outcome(failure, self._references[Attention.PRECISE])
        matches = reference.finite and error <= reference.tolerance
        return _Outcome(None if matches else f"changed the output by {error:.1e}", reference, error, kernels)

    def _reference(self, how: Attention) -> Reference:
        if how not in self._references:
            self._references[how] = Reference(self.call, how)
        return self._references[how]

    def _run(self, strategy: Strategy) -> tuple[list[torch.Tensor], frozenset[str]]:
        if strategy.shortcuts:
            check_gradients(self.call.device)
        encoded = learning = run(replace(self.call), strategy)
        if strategy.varlen:  # only in training do attention modules give away their dropout
            with patched(Patch(module, "training", True) for module in self._attending):
                learning = run(replace(self.call), strategy)
            for use in encoded.attended.uses | learning.attended.uses:
                check_kernel(use)
        # In two chunks, which shows up a head that mixes positions.
        logits = torch.cat([encoded.logits(half) for half in encoded.states.tensor_split(2)])
        return [logits, *(encoded.layers or ())[-1:]], frozenset(learning.attended.kernels)


def _first_exact(judge: _Judge) -> Verification:
    reason = "it computes a loss of its own" if judge.own_loss else None
    for strategy in _strategies(judge.call, judge.own_loss):
        failure, reference, error, kernels = judge.attempt(strategy)
        if failure is None:
            break
        reason = reason or f"{'the varlen kernel' if strategy.varlen else 'packing'} {failure}"
    call, packed = judge.call, strategy.layout in (Layout.FUSED, Layout.ISOLATED)
    reason = reason or (None if packed else "its attention cannot be isolated")
    reason = None if strategy.layout is Layout.ISOLATED else reason
    if not reference.finite:
        reason = _not_finite(reference.dtype)
    if failure is None and packed and not checkpoints_by_itself(call.model):
        fused = judge.attempt(replace(strategy, shortcuts=True))
        if fused.failure is None:
            strategy, error = replace(strategy, shortcuts=True), fused.error
        else:
            reason = reason or f"fusing its layers {fused.failure}"
    if failure is None and strategy.layout is Layout.FUSED and call.pack.sharing is not None and not call.routes:
        strategy = replace(strategy, sharing=judge.attempt(replace(strategy, sharing=True)).failure is None)
    kernel = _kernel(strategy, kernels)
    return Verification(failure is None, packed, kernel, error, reference.tolerance, reason, strategy, reference.finite)


def _not_finite(dtype: torch.dtype) -> str:
    advice = "Use bf16 or fp32 (--bf16, or --fp16 false)" if dtype == torch.float16 else "Check its weights for NaN"
    precision = str(dtype).removeprefix("torch.")
    return f"in {precision} its outputs are not finite, even for an example alone and unpacked. {advice}"


def _can_be_flat(call: Call) -> bool:
    if not isinstance(call.model, PreTrainedModel):
        return False
    return call.traits.task is Task.SEQ2SEQ or not getattr(call.model.config, "is_encoder_decoder", False)


def _strategies(call: Call, own_loss: bool) -> Iterator[Strategy]:
    task = call.traits.task
    splits = [True, False] if isinstance(call.model, PreTrainedModel) and task is not Task.FEATURES else [False]
    if _can_be_flat(call) and not own_loss:
        for split_head in [True] if task is Task.SEQUENCE else splits:
            for use_varlen in [True, False] if varlen.runs_on(call.device) else [False]:
                if attends_through_interface(call.model):
                    yield Strategy(Layout.FUSED, use_varlen, split_head)
            if task is not Task.SEQ2SEQ:
                yield Strategy(Layout.ISOLATED, split_head=split_head)
    for layout in (Layout.PADDED, Layout.SINGLE):
        for split_head in [False] if task is Task.SEQUENCE or own_loss else splits:
            yield Strategy(layout, split_head=split_head, own_loss=own_loss)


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
