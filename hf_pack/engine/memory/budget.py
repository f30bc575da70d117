"""How many tokens go through one forward pass: tried on a GPU, counted on a CPU, and lowered when memory runs out."""

import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from math import inf

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pack.core.modes import random_state_kept
from hf_pack.core.pack import Pack
from hf_pack.core.sizes import format_size
from hf_pack.engine.memory.counting import count_pass, tensor_bytes
from hf_pack.engine.memory.device import devices_of, is_out_of_memory, release_memory, share_used
from hf_pack.engine.memory.search import most_tokens, usable_bytes
from hf_pack.model.families import is_attention
from hf_pack.model.inspection import backbones, text_config, unwrap
from hf_pack.model.patches import Patch, patched

CPU_PASS = 2048  # a CPU gains nothing from longer passes
EFFICIENT_PASS = 256  # below this, recomputing activations costs less than running more passes
# Of the room or, where that is unknown, of the tokens. Real packs fragment memory more than a single trial does.
TRIAL_MARGIN = 0.95


@dataclass
class Budget:
    tokens: int
    basis: str  # how that was decided, for the summary
    recoveries: int = 0

    def can_shrink(self, failed: Pack) -> bool:
        """Whether smaller passes are worth another try. A lone example gets a second chance too."""
        if failed.passes is not None:
            return self.tokens > max(example.tokens for example in failed.examples)
        return len(failed) > 1 or 1 < failed.tokens <= self.tokens

    def shrink(self, failed_tokens: int) -> None:
        self.tokens = max(1, min(self.tokens, failed_tokens) * 3 // 4)
        self.recoveries += 1
        warnings.warn(
            f"hf_pack: out of memory on a pass of {failed_tokens:,} tokens. Redoing the work in passes of at most "
            f"{self.tokens:,}; the result is the same.",
            stacklevel=2,
        )


def whole_batch_failure(pack: Pack) -> str:
    return (
        f"The loss has to see its {len(pack)} examples ({pack.tokens:,} tokens) at once, and that does not fit in "
        "memory. Lower the batch size or max_length."
    )


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    # Forward and backward on that many tokens. Long examples cost most in attention's scores, and many short ones in
    # the varlen kernel's workspace, which grows by 128 tokens for each.
    step: Callable[[int], None]
    crowded_step: Callable[[int], None]
    longest: int  # tokens of the longest example
    batch: int  # the most tokens that there can be to divide into passes
    limit: int | None
    verify: Callable[[], object]  # after the model has changed
    companions: list[nn.Module]  # other models that the objective runs


def plan_budget(work: Workload, may_checkpoint: bool, may_skip: bool) -> Budget:
    """Leaves weights, gradients, random state and optimizer as they were. May turn on activation checkpointing."""
    on_cpu = work.device.type == "cpu"
    wanted = max(work.longest, min(work.batch, CPU_PASS) if on_cpu else work.batch)
    search = _count if on_cpu else _try
    tokens, basis = search(work, wanted)
    if may_checkpoint and tokens < min(wanted, EFFICIENT_PASS) and _enable_checkpointing(work.model):
        work.verify()
        tokens, basis = search(work, wanted)
        basis += ", with activation checkpointing turned on"
    if tokens:
        return Budget(tokens, basis)
    if may_skip and not on_cpu:
        return Budget(work.longest, "the longest example does not fit and will be skipped")
    raise torch.OutOfMemoryError(
        f"The longest example, {work.longest:,} tokens, does not fit in "
        f"{format_size(work.limit) if work.limit else 'the memory of ' + str(work.device)} even alone ({basis}). "
        "Lower max_length, train LoRA adapters on a bf16 or 4-bit model, allow activation checkpointing, or raise "
        "memory_limit. `hf-pack fit MODEL` shows what each would give."
    )


def optimizer_bytes(optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter]) -> int:
    """The state that `optimizer` keeps for `parameters` once it has stepped."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    name, defaults = type(optimizer).__name__.lower(), getattr(optimizer, "defaults", {})
    if getattr(getattr(optimizer, "args", None), "optim_bits", 32) == 8 or "8bit" in name:
        return 2 * sum(parameter.numel() for parameter in parameters)
    copies = {"sgd": bool(defaults.get("momentum")), "adafactor": 0, "adagrad": 1, "rmsprop": 1, "lion": 1}
    return copies.get(name, 2) * tensor_bytes(parameters)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _try(work: Workload, wanted: int) -> tuple[int, str]:
    long, crowded = (cache(partial(_trial, work, step)) for step in (work.step, work.crowded_step))
    tokens = wanted
    for share in (long, crowded):
        found = most_tokens(share, TRIAL_MARGIN, work.longest, tokens)
        if not found:
            return work.longest * (long(work.longest) <= 1), "tried on the device"
        unmeasured = found < tokens and not share(found)
        tokens = max(work.longest, int(found * TRIAL_MARGIN)) if unmeasured else found
    return tokens, "tried on the device"


def _trial(work: Workload, step: Callable[[int], None], tokens: int) -> float:
    """The share of the fullest device's room that a pass takes, with gradients and optimizer state in place."""
    parameters, devices = _trainable(work.model), devices_of(work.model, work.device)
    stepped, gradients = getattr(work.optimizer, "state", {}), [parameter.grad for parameter in parameters]

    def state_to_come(device: torch.device) -> int:
        return optimizer_bytes(
            work.optimizer, [weight for weight in parameters if weight.device == device and weight not in stepped]
        )

    def attempt() -> None:
        places = {parameter.device for parameter in parameters}
        ballast = [torch.empty(state_to_come(device), dtype=torch.uint8, device=device) for device in places]
        for parameter in parameters:  # as in a later micro-batch
            parameter.grad = torch.zeros_like(parameter)
        step(tokens)
        del ballast

    try:
        with patched(Patch(module, "training", True) for module in work.model.modules()), ExitStack() as stack:
            for device in devices:
                stack.enter_context(random_state_kept(device))
            return share_used(devices, work.limit, attempt)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        release_memory()
    return inf


def _count(work: Workload, wanted: int) -> tuple[int, str]:
    models = nn.ModuleList([work.model, *work.companions])
    parameters, weights = _trainable(work.model), tensor_bytes(models.parameters())
    fixed = weights + tensor_bytes(parameters) + optimizer_bytes(work.optimizer, parameters)
    room = usable_bytes(work.limit or psutil.virtual_memory().available + weights, "cpu") - fixed
    rough = _generous_bytes_per_token(models, work.longest)
    if work.limit is None and wanted * rough + tensor_bytes(parameters) < room:
        return wanted, "well within memory"
    counted = cache(lambda tokens: count_pass(models, lambda: work.step(tokens)))
    try:
        tokens = most_tokens(counted, room, work.longest, wanted)
        return tokens, f"estimated at {format_size(fixed + counted(tokens or work.longest))}"
    except Exception as error:  # quantised weights and routed experts need real values to run
        warnings.warn(
            f"hf_pack: this model's memory cannot be counted ({type(error).__name__}), only guessed.", stacklevel=2
        )
        return max(work.longest, min(wanted, room // rough)), "guessed"


def _generous_bytes_per_token(model: nn.Module, longest: int) -> int:
    """An upper bound that spares small models the seconds that counting takes."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    widths = sum(
        sum(weight.shape) for layer in layers for weight in layer.parameters(False) if min(weight.shape, default=1) > 1
    )
    configs = [vars(text_config(backbone)) for backbone in backbones(model)]
    # On a CPU, attention dropout and softcap keep every layer's scores.
    keeps_scores = any(
        value
        for config in configs
        for name, value in config.items()
        if re.search("att.*(drop|softcap)|dropout_rate", name)
    )
    scores = sum(1 for layer in layers if is_attention(type(layer))) * 32 * longest if keeps_scores else 0
    return 4 * (2 * widths + 3 * scores) + 1


def _enable_checkpointing(model: nn.Module) -> bool:
    parts = [part for part in backbones(unwrap(model)) if part.supports_gradient_checkpointing]
    if not parts or any(vars(module).get("gradient_checkpointing") for module in model.modules()):
        return False
    for part in parts:
        enable_checkpointing(part)
    return True


def enable_checkpointing(model: PreTrainedModel) -> None:
    """Renamed in transformers after 5.17."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
