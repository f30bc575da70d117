"""Trust by checking: the fastest way of running a pack that gives what its examples give alone.

`baseline.py` has the probe and compares outputs, `gradients.py` compares what is learned, and `losses.py` says whether
the model has to compute its loss itself.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_pack.attention import Attended, portable, varlen
from hf_pack.attention.varlen import check_kernel, check_sdpa
from hf_pack.core.example import IGNORE, Example
from hf_pack.core.hooks import is_library_code
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.core.modes import checked_indices, running
from hf_pack.core.pack import Pack, RunOptions, on_device
from hf_pack.core.patches import Forward, Patch, as_they_are, patched
from hf_pack.core.traits import Traits
from hf_pack.model import families
from hf_pack.model.continuing import goes_on_from_states
from hf_pack.model.features import Features, probe_features
from hf_pack.model.inputs import Call, Layout, Strategy
from hf_pack.model.inspection import evaluating
from hf_pack.model.recompute import layers_of
from hf_pack.model.running import run
from hf_pack.model.states import States
from hf_pack.model.verification.baseline import (
    PICTURE_TOKENS,
    Attention,
    Baseline,
    attending,
    off_zero,
    probe_call,
    probe_examples,
    run_alone,
    shortened_settings,
    swapping,
    with_pictures,
)
from hf_pack.model.verification.gradients import GradientCheck, raised
from hf_pack.model.verification.losses import has_usual_loss, may_have_own_loss
from hf_pack.model.wiring import MIXERS, positions_read, thinned

_KERNELS: dict[str, str] = {
    "varlen": "varlen attention",
    "sdpa": "SDPA per example",
    "eager": "eager attention per example",
    Layout.ISOLATED: "the model's attention per example",
    Layout.PADDED: "padded fallback",
    Layout.SINGLE: "padded fallback, one example per pass",
}


@dataclass(frozen=True)
class Verification:
    """`error` is the largest difference in one position's output, relative to the typical size of the outputs."""

    exact: bool  # the way this model will run matches its examples run alone
    packed: bool  # False: it runs through the padded fallback
    kernel: str
    error: float = 0.0
    tolerance: float = 0.0
    reason: str | None = None  # why the fastest way was not taken
    strategy: Strategy = field(default=Strategy(), repr=False)
    finite: bool = field(default=True, repr=False)  # False: there was nothing to compare with
    compared: tuple[str, ...] = ()  # nothing where every example does run alone
    untested: str | None = None
    sees: bool = field(default=False, repr=False)  # its tower can run apart from the rest, picture by picture

    def in_brief(self) -> str:
        """What was compared is left out where all is as usual."""
        if not (self.finite and self.exact and self.compared) or self.untested:
            return str(self)
        alone = "run alone, images included" if self.sees else "run alone"
        line = f"{self.kernel}; matches the examples {alone} (error {self.error:.1e}, tolerance {self.tolerance:.1e})"
        return f"{line}; {self.reason}" if self.reason else line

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
def verify(
    model: PreTrainedModel, forward: Forward, traits: Traits, device: torch.device, sees: bool = False
) -> Verification:
    """If it `sees`, the probe has pictures. Leaves weights, gradients, modes and random state as they were."""
    if getattr(getattr(model, "config", None), "model_type", None) in families.ALWAYS_ALONE:
        return _alone(model, forward, "its attention depends on the length of the row")
    if not sees:
        return _compared(model, forward, traits, device, None)
    assert traits.sight is not None
    if traits.sight.form is None or not is_library_code(type(model.base_model).forward):
        return _alone(model, forward, "hf_pack cannot pack the images of this family")
    try:
        with torch.inference_mode(False), evaluating(model, device), checked_indices(device):
            features = probe_features(model, traits.sight, device, PICTURE_TOKENS)
        report = _compared(model, forward, traits, device, features)
    except torch.OutOfMemoryError:
        raise
    except Exception as problem:
        return _alone(model, forward, f"running its tower apart {raised(problem)}")
    return replace(report, sees=True, compared=(*report.compared, "with images"))


def _alone(model: PreTrainedModel, forward: Forward, reason: str) -> Verification:
    strategy = Strategy(Layout.SINGLE, split_head=False, own_loss=may_have_own_loss(model, forward))
    return Verification(exact=True, packed=False, kernel=_KERNELS[Layout.SINGLE], reason=reason, strategy=strategy)


def _compared(
    model: PreTrainedModel, forward: Forward, traits: Traits, device: torch.device, features: Features | None
) -> Verification:
    with torch.inference_mode(False), evaluating(model, device, _kept(model, traits)), checked_indices(device):
        examples = probe_examples(model, traits)
        examples = examples if features is None else with_pictures(examples, features, traits)
        call = replace(probe_call(model, forward, traits, examples=examples, device=device), features=features)
        if traits.pooled and _can_be_flat(call):  # one row of logits says little
            call.options["output_hidden_states"] = True
            if not _returns_hidden_states(call):
                call.options.clear()
        if call.parallel.units:  # no stand-in can take the place of a shard
            report = _with_narrow_windows(call, [], untested="in shards")
            adapted = vars(model).get("peft_config")
            return _also_untested(report, "adapters that start at zero, in shards") if adapted else report
        report = _with_narrow_windows(call, moved := off_zero(model))
        if moved and not report.finite:
            return _also_untested(
                _with_narrow_windows(call, []), "weights that start at zero, as moving them overflowed"
            )
    return replace(report, compared=(*report.compared, "zero weights moved off zero")) if moved else report


def _kept(model: PreTrainedModel, traits: Traits) -> list[Patch]:
    """What the model's forward may change, such as a count of its calls, is afterwards as it was."""
    counters = tuple(name for name, value in vars(model).items() if type(value) in (int, float))
    buffers = {buffer: buffer.clone() for buffer in model.buffers(recurse=False) if buffer.numel() == 1}
    patches = as_they_are([model], counters) + swapping(model, "_buffers", buffers)
    if hasattr(config := getattr(model, "config", None), "__dict__"):
        patches.append(Patch(config, "problem_type", traits.problem_type))
    # The first call may be a reference model's, with the adapters off.
    adapted = [module for module in model.modules() if "_disable_adapters" in vars(module)]
    return patches + [Patch(module, "_disable_adapters", False) for module in adapted]


def _returns_hidden_states(call: Call) -> bool:
    try:
        return bool(run_alone(replace(call, pack=Pack(call.pack.examples[:1])))[0]["hidden_states"])
    except (KeyError, TypeError):  # a subclass's forward need not take the option, nor pass them on
        return False


def _with_narrow_windows(call: Call, patches: list[Patch], untested: str | None = None) -> Verification:
    """`untested` says why the gradient cannot be compared, if it cannot."""

    def search(more: list[Patch]) -> Verification:
        with patched(patches + more):
            return StrategySearch(call, untested).first_exact()

    narrowed = shortened_settings(call.model)
    try:
        return search(narrowed)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model itself cannot run with those settings
        if not narrowed:
            raise
        names = ", ".join(sorted({patch.attribute for patch in narrowed}))
        return _also_untested(
            search([]), f"examples longer than its {names}, as narrowing that raised {type(error).__name__}"
        )


def _also_untested(report: Verification, what: str) -> Verification:
    return replace(report, untested="; ".join(filter(None, [report.untested, what])))


class _Outcome(NamedTuple):
    failure: str | None
    baseline: Baseline
    error: float = inf
    kernels: frozenset[str] = frozenset()
    causal: bool = False  # no position attends to a later one
    logits: torch.Tensor | None = None
    untested: str | None = None  # why the gradient was not compared


class StrategySearch:
    """Runs the probe in one way after another."""

    def __init__(self, call: Call, untested: str | None) -> None:
        self.call, self._untested = call, untested
        self._attending = attending(call.model)
        self.recomputes = any(families.checkpoints_by_itself(type(module)) for module in call.model.modules())
        try:
            first = Baseline(call, Attention.PRECISE)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # its attention uses the product in some other way than for a softmax
            first = Baseline(call, Attention.EAGER)
        self._baselines = dict.fromkeys([Attention.PRECISE] if self._attending else Attention, first)
        usable = first if first.finite else self._baseline(Attention.LOADED)
        self.own_loss = usable.finite and not has_usual_loss(call, usable.patches)

    def first_exact(self) -> Verification:
        reason = "it computes a loss of its own" if self.own_loss else None
        unfused = None
        compared = ["outputs"]
        for strategy in _strategies(self.call, self.own_loss):
            if (outcome := self.attempt(strategy)).failure is None:
                strategy, outcome, unfused = self.best_on(strategy, outcome)
            if outcome.failure is None:
                if not outcome.untested:
                    compared.append("loss and gradient in training mode")
                break
            reason = reason or f"{'the varlen kernel' if strategy.varlen else 'packing'} {outcome.failure}"
        baseline, packed = outcome.baseline, strategy.layout.packed
        reason = reason or (None if packed else "its attention cannot be isolated")
        reason = (None if strategy.layout is Layout.ISOLATED else reason) or unfused
        return Verification(
            exact=outcome.failure is None,
            packed=packed,
            kernel=_kernel(strategy.layout, outcome.kernels),
            error=outcome.error,
            tolerance=baseline.tolerance,
            reason=reason if baseline.finite else _not_finite(baseline.dtype),
            strategy=strategy,
            finite=baseline.finite,
            compared=tuple(compared),
            untested=outcome.untested and f"the gradient, {outcome.untested}",
        )

    def attempt(self, strategy: Strategy) -> _Outcome:
        try:
            outputs, attended = self._run(strategy)
            kernels = frozenset(attended.kernels)
            flat = Attention.EAGER if "eager" in kernels else Attention.PRECISE
            baseline = self._baseline(flat if strategy.layout is Layout.FLAT else Attention.LOADED)
            matches, error = baseline.compare(outputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:
            return _Outcome(raised(problem), self._baselines[Attention.PRECISE])
        causal = self.call.traits.causal or all(band is not None and band[1] == 0 for band in attended.bands or [None])
        failure = None if matches else f"changed the output by {error:.1e}"
        return _Outcome(failure, baseline, error, kernels, causal, outputs[0])

    def best_on(self, plain: Strategy, outcome: _Outcome) -> tuple[Strategy, _Outcome, str | None]:
        """`plain`, whose outputs match, with whatever of fused layers and shared prefixes matches in every way.

        The last value says why the layers are not fused.
        """
        call, baseline, unfused = self.call, outcome.baseline, None
        can_share = plain.layout is Layout.FLAT and call.pack.sharing is not None and outcome.causal
        can_fuse = plain.layout.packed and not self.recomputes
        sharing = replace(plain, sharing=True)
        continues = cache(lambda: _holds(partial(goes_on_from_states, lambda: run(replace(call), sharing).values)))
        check = GradientCheck(call, baseline, suspect=self.recomputes, untested=self._untested)
        for fused, shares in product([True, False] if can_fuse else [False], [True, False] if can_share else [False]):
            strategy = replace(plain, fused=fused, sharing=shares)
            tried = outcome if strategy == plain else self.attempt(strategy)
            if (failure := tried.failure) is None:
                if shares and MIXERS in outcome.kernels and not continues():
                    continue
                failure, untested = check.compare(partial(run, strategy=strategy))
                if untested and self.recomputes and plain.layout.packed:
                    failure = "cannot be checked against the model's own checkpointing"
            if failure is None:
                break
            unfused = failure if fused else unfused
        note = f"fusing its layers {unfused}" if unfused and not strategy.fused else None
        if failure is None:
            strategy = replace(strategy, thins=_holds(partial(self._can_thin, strategy, tried)))
            strategy = replace(strategy, tiles=_holds(partial(self._can_tile, strategy, baseline)))
        return strategy, outcome._replace(failure=failure, untested=untested), note

    def _can_thin(self, strategy: Strategy, whole: _Outcome) -> bool:
        """Whether the logits that a loss reads stay the same without the last layer's other positions."""
        sparse = [_sparsely_labelled(example) for example in self.call.pack.examples]
        pack = self.call.pack.replace(examples=sparse, options=RunOptions(targets_only=True))
        call = replace(self.call, options={}, pack=pack)
        flat = strategy.layout is Layout.FLAT and strategy.split_head and not (self._untested or self.recomputes)
        if not flat or whole.logits is None or thinned(call, None, sum(pack.lengths)) is None:
            return False
        thin = _outputs(run(call, replace(strategy, thins=True)))[0]
        read = slice(None) if call.traits.pooled else on_device(positions_read(call), thin.device)
        got, wanted = thin[read].float(), whole.logits[read].float()
        return whole.baseline.allows(float((got - wanted).norm() / wanted.norm().clamp(min=1e-30)), times=0.1)

    def _can_tile(self, strategy: Strategy, baseline: Baseline) -> bool:
        if not strategy.layout.packed or self.recomputes or not layers_of(self.call.model):
            return False
        options = RunOptions(memory_plan=MemoryPlan.only(MemoryLevel(tiled=True)))
        call = replace(self.call, pack=self.call.pack.replace(options=options))
        return baseline.compare(_outputs(run(call, replace(strategy, tiles=True))))[0]

    def _baseline(self, attention: Attention) -> Baseline:
        if attention not in self._baselines:
            self._baselines[attention] = Baseline(self.call, attention)
        return self._baselines[attention]

    def _run(self, strategy: Strategy) -> tuple[list[torch.Tensor], Attended]:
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


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # its layers call their parts in some other way
        return False


def _sparsely_labelled(example: Example) -> Example:
    sequences = {
        name: replace(sequence, labels=np.where(np.arange(len(sequence)) % 3 == 2, sequence.labels, IGNORE))
        for name, sequence in example.sequences.items()
        if sequence.labels is not None
    }
    return replace(example, sequences=example.sequences | sequences)


def _not_finite(dtype: torch.dtype) -> str:
    advice = "Use bf16 or fp32 (--bf16, or --fp16 false)" if dtype == torch.float16 else "Check its weights for NaN"
    precision = str(dtype).removeprefix("torch.")
    return f"in {precision} its outputs are not finite, even for an example alone and unpacked. {advice}"


def _can_be_flat(call: Call) -> bool:
    if not isinstance(call.model, PreTrainedModel):
        return False
    encodes_only = "decoder_input_ids" not in call.parameters
    return call.traits.has_decoder or encodes_only or not getattr(call.model.config, "is_encoder_decoder", False)


def _strategies(call: Call, own_loss: bool) -> Iterator[Strategy]:
    traits = call.traits
    splits = [True, False] if isinstance(call.model, PreTrainedModel) and traits.head_kind.separable else [False]
    if _can_be_flat(call) and not own_loss:
        for split_head in [True] if traits.pooled else splits:
            for use_varlen in [True, False] if varlen.runs_on(call.device) else [False]:
                if attends_through_interface(call.model):
                    yield Strategy(Layout.FLAT, use_varlen, split_head)
            if not traits.has_decoder and call.features is None:
                yield Strategy(Layout.ISOLATED, split_head=split_head)
    for layout in (Layout.PADDED, Layout.SINGLE):
        for split_head in [False] if traits.pooled or own_loss else splits:
            yield Strategy(layout, split_head=split_head, own_loss=own_loss)


def attends_through_interface(model: torch.nn.Module) -> bool:
    kinds = {type(module) for module in model.modules()}
    return any(map(families.uses_interface, kinds)) or not any(map(families.is_attention, kinds))


def _kernel(layout: Layout, used: frozenset[str]) -> str:
    return _KERNELS.get(layout) or " + ".join(_KERNELS.get(name, name) for name in sorted(used, reverse=True)) or "flat"
