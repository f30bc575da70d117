"""A model with its verified way of running: a pack goes in, and `States` come out."""

import warnings
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from hf_pack.core.example import Example
from hf_pack.core.modes import autocast_dtype, running
from hf_pack.core.pack import Pack
from hf_pack.core.patches import as_now, lock_of
from hf_pack.core.pictures import NO_SIGHT
from hf_pack.core.traits import Traits
from hf_pack.model.families import checkpoints_by_itself
from hf_pack.model.features import Features, features_of
from hf_pack.model.inputs import Call, Compiler, Layout, Strategy, Tensors, flat_tensors
from hf_pack.model.inspection import backbones, evaluating, forget_inventory, read_traits, routes, takes_pack, unwrap
from hf_pack.model.parallel import Parallel
from hf_pack.model.running import run
from hf_pack.model.states import POOLINGS, States
from hf_pack.model.verification import Verification, verify
from hf_pack.model.verification.baseline import Attention, Baseline, probe_call
from hf_pack.planning.prefixes import find_sharing
from hf_pack.planning.sampler import pack_in_order

RUNNER = "_hf_pack_runner"
CHANGED = 2e-3  # more than a repeated sum differs by


class Runner:
    """It lives on its model, and is copied and pickled with it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.stock = model.forward
        self.compiler: Compiler | None = None
        self.last: Verification | None = None
        self._verified: dict[Hashable, tuple[Traits, Verification]] = {}
        self._assumed: tuple[Traits, Verification] | None = None
        self._recomputing: list[nn.Module] = []
        self.sees = False  # from the first picture on, it is verified with some
        self.has_router_loss = True  # until a call that asks for one has got none

    def forget(self) -> None:
        self._verified.clear()
        forget_inventory(self.model)

    def assume(self, strategy: Strategy) -> None:
        """For a model without weights, which cannot be verified but whose memory can be counted."""
        self.last = Verification(exact=True, packed=True, kernel="assumed", strategy=strategy)
        self._assumed = read_traits(self.model), self.last

    def verified(self, device: torch.device, announces: bool = True) -> tuple[Traits, Verification]:
        """Verifies once for each device, precision and set of adapters that the model is used with."""
        if self._assumed is not None:
            return self._assumed
        if (known := self._verified.get(self._circumstances(device))) is None:
            self._recomputing = [module for module in self.model.modules() if checkpoints_by_itself(type(module))]
            traits = read_traits(self.model)
            if self.sees and traits.sight is None:
                raise ValueError(f"{type(self.model).__name__} was given images, which it cannot see. {NO_SIGHT}")
            report = verify(self.model, self.stock, traits, device, self.sees)
            known = self._verified[self._circumstances(device)] = traits, report
            torch.clear_autocast_cache()  # weights cast under no_grad must not be reused by a pass that learns
            if announces and report.exact and not report.packed:
                warnings.warn(f"hf_pack: {type(self.model).__name__} runs as {report}.", stacklevel=2)
        self.last = known[1]
        return known

    def run(self, pack: Pack, row: Tensors, options: dict[str, object], compiled: bool = False) -> States:
        """`row` holds those of the pack's tensors that the caller has, and `options` go to the model."""
        with lock_of(self.model):
            device = next(iter(row.values()) if row else self.model.parameters()).device
            self.sees = self.sees or self._has_to_see(pack)
            traits, report = self.verified(device, pack.options.announces)
            compiler = self.compiler or (("inductor", None) if compiled else None)
            # A compiler fuses by itself, and may keep more for backward than our layers would.
            strategy = report.strategy if compiler is None else replace(report.strategy, fused=False)
            if pack.options.padded:
                strategy = Strategy(Layout.PADDED, split_head=False, own_loss=strategy.own_loss)
            compiler = None if pack.dummy or pack.options.dry_run else compiler
            tensors = flat_tensors(pack, traits, row, device)
            call = Call(self.model, self.stock, traits, pack=pack, tensors=tensors, options=options, compiler=compiler)
            self._refuse_unverified(call, report)
            # A model's own loss needs its examples in one call.
            limit = pack.tokens if strategy.own_loss else pack.options.pass_tokens or pack.tokens
            groups = []
            if pack.tokens > limit:
                groups = call.parallel.calls(pack_in_order(pack.examples, lambda example: example.tokens, limit))
            if self.sees and self._assumed is None:
                call.features = _features(call, report, strategy, in_passes=len(groups) > 1)
            states = _run_in_passes(call, strategy, groups) if len(groups) > 1 else run(call, strategy)
            self.has_router_loss = states.routing is not None or not call.routes
            return states

    def report(self) -> Verification:
        """Verifies anew: on text, and with images if the model is of a family whose images can be packed."""
        self.forget()
        device, sees, self.sees = next(self.model.parameters()).device, self.sees, False
        try:
            traits, report = self.verified(device, announces=False)
            if traits.sight is None:
                return report
            if traits.sight.form is None:
                return replace(report, untested="images, with which this family runs one example at a time")
            self.sees = True
            return self.verified(device, announces=False)[1]
        finally:
            self.sees = sees

    def compare(self, examples: list[Example]) -> tuple[bool, float]:
        """Whether a pack of these gives what they give alone, pixels and tower included; and its error."""
        device, traits = next(self.model.parameters()).device, read_traits(self.model)
        call = probe_call(self.model, self.stock, traits, examples, device)
        with running(), evaluating(self.model, device):
            baseline = Baseline(call, Attention.LOADED)
            states = self.run(call.pack, {}, {})
            return baseline.compare([states.values if states.head is None else states.head(states.values)])

    def _has_to_see(self, pack: Pack) -> bool:
        """Sharded ranks have to verify at the same call."""
        if not hasattr(getattr(self.model, "config", None), "vision_config"):
            return bool(pack.pictures)
        return Parallel.of(self.model).agree(any, bool(pack.pictures))

    def _circumstances(self, device: torch.device) -> Hashable:
        parameter = next(self.model.parameters())
        adapters = tuple(vars(self.model).get("peft_config") or ())
        recomputing = tuple(bool(getattr(module, "gradient_checkpointing", None)) for module in self._recomputing)
        own_loss = vars(self.model).get("_loss_function") is not None
        losses = own_loss, routes(self.model), self.sees
        return device, parameter.dtype, parameter.shape, autocast_dtype(device), adapters, recomputing, losses

    def _refuse_unverified(self, call: Call, report: Verification) -> None:
        name = type(self.model).__name__
        if not report.finite:
            raise ValueError(f"{name} cannot be run: {report.reason}.")
        if not report.exact:
            raise RuntimeError(f"{name} gives different outputs for the same example, even alone: {report}.")
        if report.strategy.layout is Layout.SINGLE:
            call.parallel.allow_uneven_calls(f"{name} has to run one example at a time")


def runner_of(model: nn.Module) -> Runner:
    """Of an unwrapped model."""
    if RUNNER not in vars(model):
        vars(model)[RUNNER] = Runner(model)
    return vars(model)[RUNNER]


def runners_in(model: nn.Module) -> list[Runner]:
    """The model's own, or for a custom module those of its backbones."""
    model = unwrap(model)
    parts = backbones(model) if takes_pack(model) else [model]
    if not parts:
        raise ValueError(f"{type(model).__name__} takes a pack but holds no transformers model to run it through.")
    return [runner_of(part) for part in parts]


def verify_packing(model: nn.Module) -> Verification:
    """Runs a tiny pack and its examples alone, on this model and device, and reports how packs will be run.

    For a custom module, the report is that of its least packable backbone.
    """
    return weakest([runner.report() for runner in runners_in(model)])


def weakest(reports: list[Verification]) -> Verification:
    return min(reports, key=lambda report: (report.exact, report.packed))


@torch.compiler.disable
def encode_pack(backbone: nn.Module, pack: Pack, *, output_hidden_states: bool = False, head: bool = False) -> States:
    """Runs every sequence of `pack` through `backbone`, each as if it were alone.

    Name a parameter of your module's forward `pack`, and the collator and the trainer will pass it. An example holds
    several sequences as columns such as `src_input_ids` and `mt_input_ids`.

    Args:
        head: Keep the model's head, for log-probabilities. Without it, only the model beneath the head runs.
    """
    model = unwrap(backbone) if head else unwrap(backbone).base_model
    return runner_of(model).run(pack, {}, {"output_hidden_states": True} if output_hidden_states else {})


def _features(call: Call, report: Verification, strategy: Strategy, in_passes: bool) -> Features | None:
    """None where the model is to run its tower itself, as in the stock Trainer."""
    pack, sight = call.pack, call.traits.sight
    assert sight is not None
    for example in pack.examples if pack.pictures and not pack.options.dry_run else ():
        if not example.pictures and sight.token in example.input_ids:
            raise ValueError(
                f"Example {example.index} has an image's placeholder, but no image. Add it, or remove that."
            )
    if pack.options.padded or not report.sees:
        return None
    recomputes = in_passes or any(saving.recomputed for saving in call.savings(strategy).values())
    return features_of(
        call.model, sight, pack.sequences, call.device, carried=pack.options.carried, recomputes=recomputes
    )


def _run_in_passes(call: Call, strategy: Strategy, groups: list[list[Example]]) -> States:
    """For a loss that has to see all its examples at once, in the memory of one pass.

    Each pass but the last is checkpointed as a whole: it keeps only its outputs, and runs again in backward.
    """
    options = call.pack.options
    pools_only = options.pools_only and call.traits.headless and not call.options.get("output_hidden_states")
    # Checkpointing restores the random state of the devices that its arguments are on.
    devices = {tensor.device: tensor.new_empty(0) for tensor in (*call.tensors.values(), *call.model.parameters())}
    settings = as_now(call.model)
    samples: dict[Pack, torch.Tensor] = {}

    def one_pass(part: Call, *_: torch.Tensor) -> States:
        with lock_of(call.model), settings() if part.pack in samples else nullcontext():
            states = run(part, strategy)
        sample = states.computed.detach()[-1].float().clone()
        if (first := samples.setdefault(part.pack, sample)) is not sample:
            _refuse_change(sample, first, states.computed.dtype)
        return (
            replace(states, rows=None, pools={pooling: states.pool(pooling) for pooling in POOLINGS})
            if pools_only
            else states
        )

    results: list[States] = []
    start = 0
    for examples in groups:
        pack = Pack(examples, options=options)
        if call.pack.sharing is not None:
            pack = pack.replace(sharing=find_sharing([sequence.inputs for sequence in pack.sequences]))
        stop = start + sum(pack.lengths)
        part = replace(call, pack=pack, tensors=call.select(slice(start, stop)))
        if examples is groups[-1] or not torch.is_grad_enabled():
            results.append(one_pass(part))
        else:
            with set_checkpoint_early_stop(False):
                results.append(checkpoint(one_pass, part, *devices.values(), use_reentrant=False))
        if examples is not groups[-1]:
            results[-1].head = None  # it holds the backbone's output, and the last one serves all
        torch.clear_autocast_cache()  # or the passes' gradients would be added up in half precision
        start = stop
    return _joined(call, results)


def _refuse_change(again: torch.Tensor, first: torch.Tensor, dtype: torch.dtype) -> None:
    if (again - first).norm() > max(CHANGED, 4 * torch.finfo(dtype).eps) * first.norm():
        raise RuntimeError(
            "The model was changed between a pass and its backward, which has to run that pass again. Undo the change "
            "before the loss is returned, raise max_tokens_per_forward so that a batch is one pass, or, if the "
            "examples do not affect each other, set couples_examples = False on the loss."
        )


def _joined(call: Call, parts: list[States]) -> States:
    last = parts[-1]
    whole = call.states(None if last.rows is None else torch.cat([part.values for part in parts]), last.head)
    whole.pools = last.pools and {name: torch.cat([part.pool(name) for part in parts]) for name in last.pools}
    whole.hidden_states = tuple(map(torch.cat, zip(*(part.hidden_states or () for part in parts), strict=True))) or None
    whole.routing = None if last.routing is None else torch.cat([part.routing for part in parts])  # type: ignore[misc]
    return whole
