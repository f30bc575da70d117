"""Trust by checking: the fastest way of running a pack that gives what its examples give alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_pack.attention import interface as attention
from hf_pack.attention import portable, varlen
from hf_pack.attention.varlen import check_kernel, check_sdpa
from hf_pack.core.example import IGNORE, Example, TokenSequence
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.core.modes import Patch, patched, running
from hf_pack.core.pack import Pack, RunOptions, on_device
from hf_pack.core.traits import Traits
from hf_pack.model import families
from hf_pack.model.inputs import Call, Layout, Strategy
from hf_pack.model.inspection import checked_indices, evaluating
from hf_pack.model.recompute import layers_of
from hf_pack.model.running import run_flat, run_padded
from hf_pack.model.states import States
from hf_pack.model.verification.baseline import (
    Attention,
    Baseline,
    attending,
    off_zero,
    probe_call,
    probe_examples,
    run_alone,
    shortened_settings,
)
from hf_pack.model.verification.gradients import GradientCheck, raised
from hf_pack.model.wiring import positions_read, thinned

_PACKED = (Layout.FLAT, Layout.ISOLATED)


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
    compared: tuple[str, ...] = ()  # nothing where every example does run alone
    untested: str | None = None

    def __str__(self) -> str:
        if not self.finite:
            return f"CANNOT BE VERIFIED: {self.reason}"
        if not self.compared:
            return f"{self.kernel}; nothing compared, since every example does run alone; {self.reason}"
        verdict = "matches" if self.exact else "DIFFERS FROM"
        line = f"{self.kernel}; {verdict} examples run alone (error {self.error:.1e}, tolerance {self.tolerance:.1e})"
        compared = f"compared {', '.join(self.compared)}"
        return "; ".join(filter(None, [line, compared, self.reason, self.untested and f"NOT TESTED: {self.untested}"]))


@running()
def run(call: Call, strategy: Strategy) -> States:
    return (run_flat if strategy.layout in _PACKED else run_padded)(call, strategy)


@running()
def verify(model: PreTrainedModel, forward: Callable[..., Any], traits: Traits, device: torch.device) -> Verification:
    """Leaves weights, gradients, modes and random state as they were."""
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) in families.ALWAYS_ALONE:
        strategy = Strategy(Layout.SINGLE, split_head=False)
        reason = "its attention depends on the length of the row"
        return Verification(True, False, _kernel(strategy, frozenset()), 0.0, 0.0, reason, strategy)
    kept = [Patch(config, "problem_type", traits.problem_type)] if hasattr(config, "__dict__") else []
    # The first call may be a baseline model's, with the adapters off.
    kept += [
        Patch(module, "_disable_adapters", False) for module in model.modules() if "_disable_adapters" in vars(module)
    ]
    with torch.inference_mode(False), evaluating(model, device), patched(kept), checked_indices(device):
        call = probe_call(model, forward, traits, probe_examples(model, traits), device)
        if traits.pooled and _can_be_flat(call):  # one row of logits says little
            call.options["output_hidden_states"] = True
            if not _returns_hidden_states(call):
                call.options.clear()
        moved = [] if call.inventory.shards else off_zero(model)
        with patched(moved):
            report = _with_narrow_windows(call)
        if moved and not report.finite:
            return _also_untested(_with_narrow_windows(call), "weights that start at zero, as moving them overflowed")
    if call.inventory.shards and vars(model).get("peft_config"):
        return _also_untested(report, "adapters that start at zero, under FSDP")
    return replace(report, compared=(*report.compared, "zero weights moved off zero")) if moved else report


def _returns_hidden_states(call: Call) -> bool:
    try:
        return bool(run_alone(replace(call, pack=Pack(call.pack.examples[:1])))[0]["hidden_states"])
    except (KeyError, TypeError):  # a subclass's forward need not take the option, nor pass them on
        return False


def _with_narrow_windows(call: Call) -> Verification:
    narrowed = shortened_settings(call.model)
    try:
        with patched(narrowed):
            return _first_exact(StrategySearch(call))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model itself cannot run with those settings
        if not narrowed:
            raise
        names = ", ".join(sorted({patch.attribute for patch in narrowed}))
        untested = f"examples longer than its {names}, as narrowing that raised {type(error).__name__}"
        return _also_untested(_first_exact(StrategySearch(call)), untested)


def _also_untested(report: Verification, what: str) -> Verification:
    return replace(report, untested="; ".join(filter(None, [report.untested, what])))


class _Outcome(NamedTuple):
    failure: str | None
    baseline: Baseline
    error: float = inf
    kernels: frozenset[str] = frozenset()
    causal: bool = False  # no position attends to a later one
    untested: str | None = None  # why the gradient was not compared


class StrategySearch:
    """Runs the probe in one way after another."""

    def __init__(self, call: Call) -> None:
        self.call, self._attending = call, attending(call.model)
        self.recomputes = any(families.checkpoints_by_itself(type(module)) for module in call.model.modules())
        try:
            first = Baseline(call, Attention.PRECISE)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # its attention uses the product in some other way than for a softmax
            first = Baseline(call, Attention.EAGER)
        self._baselines = dict.fromkeys([Attention.PRECISE] if self._attending else Attention, first)
        usable = first if first.finite else self._baseline(Attention.OWN)
        self.own_loss = usable.finite and not call.traits.headless and not usable.has_usual_loss()

    def attempt(self, strategy: Strategy) -> _Outcome:
        try:
            outputs, attended = self._run(strategy)
            kernels = frozenset(attended.kernels)
            flat = Attention.EAGER if "eager" in kernels else Attention.PRECISE
            baseline = self._baseline(flat if strategy.layout is Layout.FLAT else Attention.OWN)
            error = baseline.error(outputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:
            return _Outcome(raised(problem), self._baselines[Attention.PRECISE])
        causal = self.call.traits.causal or all(band is not None and band[1] == 0 for band in attended.bands or [None])
        matches = baseline.finite and error <= baseline.tolerance
        return _Outcome(None if matches else f"changed the output by {error:.1e}", baseline, error, kernels, causal)

    def best_on(self, plain: Strategy, outcome: _Outcome) -> tuple[Strategy, _Outcome, str | None]:
        """`plain`, whose outputs match, with whatever of fused layers and shared prefixes also gives the gradient.

        The last value says why the layers are not fused.
        """
        call, unfused, extras = self.call, None, [plain]
        if plain.layout is Layout.FLAT and call.pack.sharing is not None and outcome.causal and not call.routes:
            sharing = replace(plain, sharing=True)
            extras += [] if self.attempt(sharing).failure else [sharing]
        if plain.layout in _PACKED and not self.recomputes:
            unfused = self.attempt(replace(plain, fused=True)).failure
            extras += [] if unfused else [replace(strategy, fused=True) for strategy in extras]
        check = GradientCheck(call, outcome.baseline, self.recomputes)
        for strategy in reversed(extras):
            failure, untested = check.compare(partial(run, strategy=strategy))
            if untested and self.recomputes and plain.layout in _PACKED:
                failure = "cannot be checked against the model's own checkpointing"
            if failure is None:
                break
            unfused = failure if strategy.fused else unfused
        note = f"fusing its layers {unfused}" if unfused and not strategy.fused else None
        if failure is None:
            strategy = replace(strategy, thins=self._can_thin(strategy, outcome.baseline.tolerance))
            strategy = replace(strategy, tiles=self._can_tile(strategy, outcome.baseline))
        return strategy, outcome._replace(failure=failure, untested=untested), note

    def _can_thin(self, strategy: Strategy, tolerance: float) -> bool:
        """Whether the logits that a loss reads stay the same without the last layer's other positions."""
        sparse = [_sparsely_labelled(example) for example in self.call.pack.examples]
        pack = self.call.pack.replace(examples=sparse, options=RunOptions(targets_only=True))
        call = replace(self.call, options={}, pack=pack)
        flat = strategy.layout is Layout.FLAT and strategy.split_head and not (call.inventory.shards or self.recomputes)
        if not flat or thinned(call, None, sum(call.pack.lengths)) is None:
            return False
        try:
            whole, thin = (run(replace(call), replace(strategy, thins=own)).logits().float() for own in (False, True))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # its layer calls that part in some other way
            return False
        read = slice(None) if call.traits.pooled else on_device(positions_read(call), whole.device)
        return bool((thin[read] - whole[read]).norm() <= tolerance / 10 * whole[read].norm())

    def _can_tile(self, strategy: Strategy, baseline: Baseline) -> bool:
        if strategy.layout not in _PACKED or self.recomputes or not layers_of(self.call.model):
            return False
        try:
            tiled = RunOptions(memory_plan=MemoryPlan.only(MemoryLevel(tiled=True)))
            call = replace(self.call, pack=self.call.pack.replace(options=tiled))
            return baseline.error(_outputs(run(call, replace(strategy, tiles=True)))) <= baseline.tolerance
        except torch.OutOfMemoryError:
            raise
        except Exception:  # its layer calls those parts in some other way
            return False

    def _baseline(self, how: Attention) -> Baseline:
        if how not in self._baselines:
            self._baselines[how] = Baseline(self.call, how)
        return self._baselines[how]

    def _run(self, strategy: Strategy) -> tuple[list[torch.Tensor], attention.Attended]:
        states = learning = run(replace(self.call), strategy)
        if strategy.varlen:  # only in training do attention modules give away their dropout
            with patched(Patch(module, "training", True) for module in self._attending):
                learning = run(replace(self.call), strategy)
            for use in states.attended.varlen_uses | learning.attended.varlen_uses:
                check_kernel(use)
        if self.call.device.type not in portable.NATIVE_GQA:  # a CPU's kernel is the one that the tests run
            for use in states.attended.sdpa_uses:
                check_sdpa(use)
        return _outputs(states), learning.attended


def _outputs(states: States) -> list[torch.Tensor]:
    """The logits in two chunks, which shows up a head that mixes positions."""
    logits = torch.cat([states.head(half) for half in states.values.tensor_split(2)]) if states.head else states.values
    return [logits, *(states.hidden_states or ())[-1:]]


def _sparsely_labelled(example: Example) -> Example:
    def sparse(own: TokenSequence) -> TokenSequence:
        return (
            own
            if own.labels is None
            else replace(own, labels=np.where(np.arange(len(own)) % 3 == 2, own.labels, IGNORE))
        )

    return replace(example, sequences={name: sparse(own) for name, own in example.sequences.items()})


def _first_exact(search: StrategySearch) -> Verification:
    reason, unfused = "it computes a loss of its own" if search.own_loss else None, None
    compared = ["outputs"]
    for strategy in _strategies(search.call, search.own_loss):
        if (outcome := search.attempt(strategy)).failure is None:
            strategy, outcome, unfused = search.best_on(strategy, outcome)
        if outcome.failure is None:
            compared += [] if outcome.untested else ["loss and gradient in training mode"]
            break
        reason = reason or f"{'the varlen kernel' if strategy.varlen else 'packing'} {outcome.failure}"
    baseline, packed = outcome.baseline, strategy.layout in _PACKED
    reason = reason or (None if packed else "its attention cannot be isolated")
    reason = (None if strategy.layout is Layout.ISOLATED else reason) or unfused
    return Verification(
        exact=outcome.failure is None,
        packed=packed,
        kernel=_kernel(strategy, outcome.kernels),
        error=outcome.error,
        tolerance=baseline.tolerance,
        reason=reason if baseline.finite else _not_finite(baseline.dtype),
        strategy=strategy,
        finite=baseline.finite,
        compared=tuple(compared),
        untested=outcome.untested and f"the gradient, {outcome.untested}",
    )


def _not_finite(dtype: torch.dtype) -> str:
    advice = "Use bf16 or fp32 (--bf16, or --fp16 false)" if dtype == torch.float16 else "Check its weights for NaN"
    precision = str(dtype).removeprefix("torch.")
    return f"in {precision} its outputs are not finite, even for an example alone and unpacked. {advice}"


def _can_be_flat(call: Call) -> bool:
    if not isinstance(call.model, PreTrainedModel):
        return False
    encodes_only = call.traits.headless and "decoder_input_ids" not in call.parameters
    return call.traits.has_decoder or encodes_only or not getattr(call.model.config, "is_encoder_decoder", False)


def _strategies(call: Call, own_loss: bool) -> Iterator[Strategy]:
    traits = call.traits
    splits = (
        [True, False] if isinstance(call.model, PreTrainedModel) and not (traits.headless or traits.spans) else [False]
    )
    if _can_be_flat(call) and not own_loss:
        for split_head in [True] if traits.pooled else splits:
            for use_varlen in [True, False] if varlen.runs_on(call.device) else [False]:
                if attends_through_interface(call.model):
                    yield Strategy(Layout.FLAT, use_varlen, split_head)
            if not traits.has_decoder:
                yield Strategy(Layout.ISOLATED, split_head=split_head)
    for layout in (Layout.PADDED, Layout.SINGLE):
        for split_head in [False] if traits.pooled or own_loss else splits:
            yield Strategy(layout, split_head=split_head, own_loss=own_loss)


def attends_through_interface(model: torch.nn.Module) -> bool:
    kinds = {type(module) for module in model.modules()}
    return any(map(families.uses_interface, kinds)) or not any(map(families.is_attention, kinds))


def _kernel(strategy: Strategy, used: frozenset[str]) -> str:
    if strategy.layout is Layout.FLAT:
        names = {"varlen": "varlen attention", "sdpa": "SDPA per example", "eager": "eager attention per example"}
        return " + ".join(names.get(name, name) for name in sorted(used, reverse=True)) or "flat"
    return {
        Layout.ISOLATED: "the model's attention per example",
        Layout.PADDED: "padded fallback",
        Layout.SINGLE: "padded fallback, one example per pass",
    }[strategy.layout]
