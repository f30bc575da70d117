"""What fits on a card, worked out from a model's config: no weights, no GPU."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from hf_pack.core.pack import Pack
from hf_pack.core.row import row_tensors
from hf_pack.core.sizes import GIB, format_size, parse_size
from hf_pack.data.overlong import stretched
from hf_pack.engine.forward import Request, prepare
from hf_pack.engine.memory.budget import enable_checkpointing
from hf_pack.engine.memory.counting import count_pass, tensor_bytes
from hf_pack.engine.memory.search import most_tokens, usable_bytes, worst_pack
from hf_pack.model.adapters import add_adapters
from hf_pack.model.auto import auto_class
from hf_pack.model.call import Layout, Strategy
from hf_pack.model.chunked import default_chunk_tokens
from hf_pack.model.runner import runners_in
from hf_pack.model.verification.verify import attends_through_interface
from hf_pack.objectives.usual import schema_for

METHODS = ("full", "lora", "qlora")
NF4_BYTES = (4 + 8 / 64 + 32 / (64 * 256)) / 8  # per weight, with double quantisation
SMALLEST_PASS, LARGEST_PASS = 128, 131072


@dataclass(frozen=True)
class FitRow:
    """Bytes at `tokens`, which is `max_tokens_per_forward` unless a pass size was asked for or nothing fits."""

    method: str
    checkpointing: bool
    max_tokens_per_forward: int  # 0: does not fit
    tokens: int
    weights: int
    adapters: int
    gradients: int
    optimizer: int
    activations: int
    logits: int

    @property
    def total(self) -> int:
        return self.weights + self.adapters + self.gradients + self.optimizer + self.activations + self.logits


@dataclass(frozen=True)
class Fit:
    max_tokens_per_forward: int  # of the method and checkpointing that were asked for
    flags: str
    memory_limit: int
    allowance: int  # kept free for the CUDA context and the allocator
    max_length: int
    rows: tuple[FitRow, ...]

    def __str__(self) -> str:
        parts = ("weights", "adapters", "gradients", "optimizer", "activations", "logits", "total")
        lines = [
            f"Estimated for {format_size(self.memory_limit)}, of which {format_size(self.allowance)} is kept for the "
            f"CUDA context and the allocator. Examples of up to {self.max_length:,} tokens; sizes in GiB.",
            f"{'method':7}{'checkpointing':>14}{'tokens/pass':>13}" + "".join(f"{part:>12}" for part in parts),
        ]
        for row in self.rows:
            tokens = f"{row.max_tokens_per_forward:,}" if row.max_tokens_per_forward else "does not fit"
            sizes = "".join(f"{getattr(row, part) / GIB:12.2f}" for part in parts)
            lines.append(f"{row.method:7}{'yes' if row.checkpointing else 'no':>14}{tokens:>13}{sizes}")
        return "\n".join([*lines, f"Flags: {self.flags}"])


def estimate_fit(
    model: str | PreTrainedConfig,
    memory_limit: int | str = "24GiB",
    *,
    method: str = "lora",
    checkpointing: bool = True,
    lora_r: int = 16,
    dtype: str = "bfloat16",
    max_length: int | None = None,
    min_length: int | None = None,
    task: str | None = None,
    tokens: int | None = None,
    device: str = "cuda",
    compare: bool = True,
    trust_remote_code: bool = False,
) -> Fit:
    """Counts the real packed forward and backward pass on fake tensors, with AdamW and every position a target.

    Args:
        model: A hub name, a folder, a config.json or a config.
        method: "full" (fp32 weights under autocast), "lora" or "qlora" (both on all linear layers).
        max_length: The longest example. Default: 2,048, or the model's context if that is shorter.
        min_length: The length of the shortest examples, if a pass can be full of them. Many short examples need more
            memory in CUDA's attention kernel than few long ones. Default: all examples have `max_length`.
        task: The head, as for `hf-pack check`. Default: the one that the config names.
        tokens: Break memory down at this pass size instead of at the largest that fits.
        device: "cuda" or "cpu", whose kernels keep different tensors.
        compare: Also estimate the other methods, with and without checkpointing.
    """
    if method not in METHODS or dtype not in ("bfloat16", "float16", "float32") or device not in ("cuda", "cpu"):
        raise ValueError(f"method is one of {METHODS}, dtype bfloat16, float16 or float32, and device cuda or cpu.")
    if min(lora_r, max_length or 1, 1 if min_length is None else min_length, tokens or 1) < 1:
        raise ValueError("lora_r, max_length, min_length and tokens must be positive.")
    limit = parse_size(memory_limit, "memory_limit")
    room = usable_bytes(limit, device)
    config = (
        model
        if isinstance(model, PreTrainedConfig)
        else AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    )

    @cache
    def build(adapters: bool, recompute: bool) -> _Weightless:
        with torch.device("meta"):
            weights = getattr(torch, dtype) if adapters else torch.float32
            built = auto_class(config, task).from_config(
                copy.deepcopy(config), dtype=weights, trust_remote_code=trust_remote_code
            )
            built = add_adapters(built, LoraConfig(r=lora_r, target_modules="all-linear"), True) if adapters else built
        return _Weightless(built, recompute, getattr(torch, dtype), (max_length, min_length), device)

    cases = [(m, c) for m in METHODS for c in (False, True)] if compare else [(method, checkpointing)]
    rows = {(m, c): build(m != "full", c).row(m, room, tokens) for m, c in cases}
    chosen, length = rows[method, checkpointing], build(method != "full", checkpointing).max_length
    fitting = [row for row in (chosen, *reversed(rows.values())) if row.max_tokens_per_forward]
    flags = _flags(fitting[0], dtype, lora_r, length, memory_limit) if fitting else "none: it does not fit"
    return Fit(chosen.max_tokens_per_forward, flags, limit, limit - room, length, tuple(rows.values()))


class _Weightless:
    def __init__(
        self,
        model: PreTrainedModel,
        checkpointing: bool,
        dtype: torch.dtype,
        lengths: tuple[int | None, int | None],
        device: str,
    ) -> None:
        self.model, self.checkpointing, self.dtype = model, checkpointing, dtype
        self.traits = prepare(model)
        self.max_length = lengths[0] or min(2048, self.traits.context or 2048)
        self.lengths = {self.max_length, min(lengths[1] or self.max_length, self.max_length)}
        self.chunk = default_chunk_tokens(device, self.traits.outputs)
        (runner,) = runners_in(model)
        layout = Layout.FLAT if attends_through_interface(runner.model) else Layout.ISOLATED
        runner.assume(Strategy(layout, varlen=device == "cuda", fused=True))
        if checkpointing:
            enable_checkpointing(runner.model)
        self.peak = cache(lambda tokens: max(self._count(tokens, length) for length in self.lengths))

    def row(self, method: str, room: int, tokens: int | None) -> FitRow:
        trained = tensor_bytes(parameter for parameter in self.model.parameters() if parameter.requires_grad)
        adapters = 0 if method == "full" else trained
        weights, unpacked = tensor_bytes([*self.model.parameters(), *self.model.buffers()]) - adapters, 0
        if method == "qlora":  # each quantised matrix is unpacked for the moment of its matmul
            matrices = [layer.base_layer.weight for layer in _adapted(self.model)]
            weights += int(sum(matrix.numel() for matrix in matrices) * NF4_BYTES) - tensor_bytes(matrices)
            unpacked = max(tensor_bytes([matrix]) for matrix in matrices)
        left = room - weights - adapters - 3 * trained - unpacked
        most = 0
        if left > 0:
            high = min(LARGEST_PASS, 4 * self.max_length)
            if self.peak(high) <= left:  # the slope can only steepen, so extending it overshoots the answer
                slope = max(1, (self.peak(high) - self.peak(SMALLEST_PASS)) / max(1, high - SMALLEST_PASS))
                high = min(LARGEST_PASS, int(high + (left - self.peak(high)) / slope * 1.02))
            most = most_tokens(self.peak, left, min(SMALLEST_PASS, high), high)
        shown = tokens or most or SMALLEST_PASS
        live = self.peak(shown) if tokens or left > 0 else 0
        width = 0 if self.traits.pooled else self.traits.outputs or 0
        logits = min(live, min(shown, self.chunk) * width * (4 + self.dtype.itemsize * (1 + (self.dtype.itemsize < 4))))
        return FitRow(
            method,
            self.checkpointing,
            most,
            shown,
            weights,
            adapters,
            trained,
            2 * trained,
            live - logits + unpacked,
            logits,
        )

    def _count(self, tokens: int, length: int) -> int:
        scores = self.traits.label_per_output and self.traits.pooled
        record = {"input_ids": [5], "labels": [0] * ((self.traits.outputs or 1) if scores else 1)}
        example = stretched(schema_for(self.traits).parse(record, 0), length)
        pack = Pack(worst_pack(example, tokens), chunk_tokens=self.chunk)
        batch = row_tensors(pack, self.traits)

        def step() -> None:
            with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
                loss = self.model(**batch, pack=pack, pack_request=Request())["loss"]
            loss.backward()

        try:
            return count_pass(self.model, step)
        except RuntimeError as error:
            raise ValueError(
                f"This model's forward pass depends on its values, so it cannot be counted ({str(error)[:80]}). "
                "PackingTrainer still finds the pass size by trying on the GPU."
            ) from error


def _adapted(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


def _flags(row: FitRow, dtype: str, lora_r: int, max_length: int, memory_limit: int | str) -> str:
    flags = {"full": "--no_lora", "lora": f"--lora_r {lora_r}", "qlora": f"--lora_r {lora_r} --load_in_4bit"}[
        row.method
    ]
    flags += {"bfloat16": " --bf16", "float16": " --fp16", "float32": ""}[dtype]
    flags += " --gradient_checkpointing" * row.checkpointing
    tokens = row.max_tokens_per_forward
    return (
        f"{flags} --max_length {min(max_length, tokens)} --max_tokens_per_forward {tokens} --memory_limit "
        f"{memory_limit}"
    )
