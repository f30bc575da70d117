"""What fits on a card, from a model's config alone: its passes are counted on fake tensors, with no weights or GPU."""

import copy
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from math import inf
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.training_args import OptimizerNames

from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.core.pack import Pack, RunOptions, row_tensors
from hf_pack.core.progress import progress as progress_bar
from hf_pack.core.text import GIB, format_size, format_table, parse_size
from hf_pack.data.overlong import stretched
from hf_pack.model import towers
from hf_pack.model.adapters import add_adapters, set_up_tower
from hf_pack.model.experts import is_stacked, stacks_of
from hf_pack.model.features import TOKENS_AT_A_TIME
from hf_pack.model.head import default_chunk_tokens
from hf_pack.model.inputs import Layout, Strategy
from hf_pack.model.inspection import text_config, unwrap
from hf_pack.model.loading import auto_class, base_of
from hf_pack.model.recompute import layers_of, savings_of
from hf_pack.model.runner import runners_in
from hf_pack.model.verification import attends_through_interface
from hf_pack.objectives.usual import schema_for
from hf_pack.training import budget
from hf_pack.training.budget import PRECISION, most_tokens, usable_bytes, worst_pack
from hf_pack.training.cards import DDP, IN_RAM, NF4_BYTES, SPREADS, ZERO_2, Held, gathered_bytes
from hf_pack.training.counting import Counter, state_bytes, tensor_bytes
from hf_pack.training.forward import Request, prepare

METHODS = ("full", "lora", "qlora")
_NAMES = {"full": "full finetuning", "lora": "LoRA", "qlora": "QLoRA"}
SCALE_BYTES = 4 / 64  # per weight of a stack of experts, whose scales are unpacked together
SMALLEST_PASS, PROBE, LARGEST_PASS, LONGEST_EXAMPLE = 128, 8192, 2**17, 2**20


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
class Longest:
    """One example alone in its pass, on the cheapest level that holds it."""

    method: str
    tokens: int  # 0: none fits
    how: str  # what that level does, in words
    total: int  # bytes on the device
    host_memory: int
    added_work: float  # by recomputation, as a share of the weights' matmuls without it
    spread: str | None = None  # how several cards share the work: the way with the least traffic that fits

    def cells(self) -> list[str]:
        if not self.tokens:
            return [self.method, "does not fit"]
        sizes = (f"{size / GIB:.2f}" for size in (self.total, self.host_memory))
        return [self.method, f"{self.tokens:,}", *sizes, f"{self.added_work:.0%}", self.how]


@dataclass(frozen=True)
class Fit:
    max_tokens_per_forward: int  # of the method and checkpointing that were asked for
    flags: str
    memory_limit: int
    allowance: int  # kept free for the CUDA context and the allocator
    max_length: int
    rows: tuple[FitRow, ...]
    longest_example: int = 0  # for the method that was asked for, with every means of saving memory
    longest: tuple[Longest, ...] = ()  # for each method
    at_max_length: Longest | None = None
    context: int | None = None  # no example is longer
    verdict: str = ""
    command: str | None = None  # None: nothing fits

    def __str__(self) -> str:
        parts = ("weights", "adapters", "gradients", "optimizer", "activations", "logits", "total")
        passes = [["method", "checkpointing", "tokens/pass", *parts]]
        for row in self.rows:
            tokens = f"{row.max_tokens_per_forward:,}" if row.max_tokens_per_forward else "does not fit"
            sizes = (f"{getattr(row, part) / GIB:.2f}" for part in parts)
            passes.append([row.method, "yes" if row.checkpointing else "no", tokens, *sizes])
        header = ["method", "tokens", "device", "host", "added work", "its pass"]
        context = f", up to the model's context of {self.context:,}" if self.context else ""
        paragraphs = [
            f"Estimated for {format_size(self.memory_limit)}, of which {format_size(self.allowance)} is kept for the "
            f"CUDA context and the allocator. Examples of up to {self.max_length:,} tokens; sizes in GiB.\n"
            + format_table(passes),
            f"The longest example{context}:\n" + format_table([header, *map(Longest.cells, self.longest)], left=(0, 5)),
        ]
        if self.at_max_length:
            paragraphs += ["An example of max_length:\n" + format_table([header, self.at_max_length.cells()], (0, 5))]
        verdict = self.verdict + (f"\nTo train it:\n  {self.command}" if self.command else "")
        return "\n\n".join([verdict, *paragraphs])


def estimate_fit(
    model: str | PreTrainedConfig,
    memory_limit: int | str = "24GB",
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
    lora_dropout: float = 0.0,
    optim: str = "adamw_torch",
    pictures: Sequence[int] = (),
    vision_tower: str | None = None,
    cards: int = 1,
    progress: bool = False,
) -> Fit:
    """Counts the real packed forward and backward pass on fake tensors, with every position a target.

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
        optim: As in `TrainingArguments`.
        pictures: The tokens of each image, or tile, of an example. The tower's memory then follows from its widths.
        vision_tower: As in `PackingArguments`. Default: frozen.
        cards: How many there are, each of `memory_limit`. All figures are for one of them.
        progress: Show a bar on standard error.
    """
    if method not in METHODS or dtype not in ("bfloat16", "float16", "float32") or device not in ("cuda", "cpu"):
        raise ValueError(f"method is one of {METHODS}, dtype bfloat16, float16 or float32, and device cuda or cpu.")
    if min(lora_r, max_length or 1, 1 if min_length is None else min_length, tokens or 1, cards) < 1:
        raise ValueError("lora_r, max_length, min_length, tokens and cards must be positive.")
    if not 0 <= lora_dropout < 1:
        raise ValueError(f"lora_dropout must be at least 0 and below 1, not {lora_dropout}.")
    optim = OptimizerNames(optim).value
    limit = parse_size(memory_limit, "memory_limit")
    usable = usable_bytes(limit, device)
    config = model
    if not isinstance(model, PreTrainedConfig):
        source = model if Path(model).is_file() else base_of(model) or model
        with _blaming_the_config():
            config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)

    @cache
    def build(adapters: bool, as_computed: bool = False) -> MetaModel:
        lora = LoraConfig(r=lora_r, lora_dropout=lora_dropout, target_modules="all-linear") if adapters else None
        kind = partial(MetaModel, task=task, trust_remote_code=trust_remote_code, pictures=pictures, tower=vision_tower)
        with _blaming_the_config():
            weights = getattr(torch, dtype)
            lengths: dict[str, Any] = {"max_length": max_length, "min_length": min_length}
            return kind(config, lora, weights, device=device, as_computed=as_computed, **lengths)

    rows, longest, in_ram = dict[tuple[str, bool], FitRow](), dict[str, Longest](), dict[str, int]()
    for name in METHODS if compare else [method]:
        with progress_bar(f"Counting the memory of {_NAMES[name]}", quiet=not progress):
            estimate = one = _Estimate(build(name != "full"), name, optim=optim, usable=usable)
            for spread in SPREADS if cards > 1 else ():
                if (estimate := one.over(cards, spread, partial(build, False, True))).holds(one.model.max_length):
                    break
            for recomputes in (False, True) if compare else [checkpointing]:
                rows[name, recomputes] = estimate.row(recomputes, tokens)
            longest[name] = estimate.longest()
            if estimate.spread == IN_RAM:
                in_ram[name] = (
                    cards * estimate.example(min(estimate.model.max_length, longest[name].tokens)).host_memory
                )
        if name == method:
            length, context = estimate.model.max_length, estimate.model.traits.context
            at_max_length = estimate.example(length) if 0 < length < longest[name].tokens else None
    flags, command = "none: it does not fit", None
    order = [name for name in dict.fromkeys([method, "lora", "qlora"]) if name in longest and longest[name].tokens]
    if method == "lora" and "lora" in in_ram:  # 4 bits need a quarter of that RAM, or none
        order.reverse()
    if best := next((name for name in order if longest[name].tokens >= length), order[-1] if order else None):
        flags = _flags(best, dtype, lora_r=lora_r, lora_dropout=lora_dropout, optim=optim)
        flags += (
            f" --vision_tower {'full' if (best, vision_tower) == ('full', 'lora') else vision_tower}"
            if vision_tower
            else ""
        )
        flags += f" --memory_limit {str(memory_limit).replace(' ', '')}"
        start = "hf-pack"
        if way := longest[best].spread:
            start = f"accelerate launch --num_processes {cards}{SPREADS[way][0]} -m hf_pack"
            flags += SPREADS[way][1]
        command = f"{start} train --model_name_or_path {shlex.quote(_name_of(model))} --dataset FILE {flags}"
        if max_length or longest[best].tokens < length:  # the run finds its passes, and its longest example, itself
            command += f" --max_length {min(length, longest[best].tokens)}"
        flags += f" --max_length {min(length, longest[best].tokens)}"
        if size := rows[best, checkpointing].max_tokens_per_forward:
            flags += f" --max_tokens_per_forward {size}"
    sizes = rows[method, checkpointing].max_tokens_per_forward, flags, limit, limit - usable, length
    examples = longest[method].tokens, tuple(longest.values()), at_max_length, context
    verdict = _verdict(longest, best, limit, length, cards)
    verdict += f"\nWith {_NAMES[best]}, the run needs {in_ram[best] / GIB:.0f} GiB of RAM." if best in in_ram else ""
    return Fit(*sizes, tuple(rows.values()), *examples, verdict, command)


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError):
        raise
    except Exception as error:  # a model's own code may raise anything
        raise ValueError(f"No model can be built from this config ({_briefly(error)}).") from error


def _briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


def _name_of(model: str | PreTrainedConfig) -> str:
    return "MODEL" if isinstance(model, PreTrainedConfig) or Path(model).is_file() else str(model)


def _verdict(longest: dict[str, Longest], best: str | None, limit: int, length: int, cards: int) -> str:
    def named(name: str) -> str:
        return f"{_NAMES[name]} under {spread}" if (spread := longest[name].spread) else _NAMES[name]

    def outcome(name: str) -> str:
        tokens = longest[name].tokens
        return f"{named(name)} " + (f"fits examples of up to {tokens:,} tokens." if tokens else "does not fit.")

    card = f"{limit / GIB:g} GB" if limit % GIB == 0 else format_size(limit)
    card = f"{cards} cards of {card}" if cards > 1 else card
    if best is None:
        first = f"It does not fit in {card}. Choose a smaller model, or a card with more memory."
    elif longest[best].tokens < length:
        first = f"It fits in {card} with {named(best)}, but not with examples of {length:,} tokens."
    else:
        first = f"It fits in {card} with {named(best)}."
    return "\n".join([first, *(f"  {outcome(name)}" for name in longest)])


def _flags(method: str, dtype: str, *, lora_r: int, lora_dropout: float, optim: str) -> str:
    """None for checkpointing, which each pass gets as it needs it."""
    adapters = f"--lora_r {lora_r} --lora_dropout {lora_dropout}" if lora_dropout else f"--lora_r {lora_r}"
    flags = {"full": "--no_lora", "lora": adapters, "qlora": f"{adapters} --load_in_4bit"}[method]
    flags += {"bfloat16": " --bf16", "float16": " --fp16", "float32": " --bf16 false"}[dtype]
    return flags if optim == "adamw_torch" else f"{flags} --optim {optim}"


class MetaModel:
    """A model without weights, and the peak memory of its passes."""

    def __init__(
        self,
        config: PreTrainedConfig,
        lora: LoraConfig | None,
        dtype: torch.dtype,
        *,
        device: str,
        max_length: int | None,
        min_length: int | None = None,
        task: str | None = None,
        trust_remote_code: bool = False,
        pictures: Sequence[int] = (),
        tower: str | None = None,
        as_computed: bool = False,
    ) -> None:
        """Frozen weights are in `dtype`, and trained ones in fp32 unless they are `as_computed`."""
        options = {"dtype": dtype if lora or as_computed else torch.float32, "trust_remote_code": trust_remote_code}
        with torch.device("meta"):
            module = auto_class(config, task, bool(pictures or tower)).from_config(copy.deepcopy(config), **options)
            tower = "full" if tower == "lora" and not lora else tower or ("frozen" if pictures else None)
            set_up_tower(module, tower, with_adapters=bool(lora), has_adapters=False)
            module = add_adapters(module, lora, True, tower=tower) if lora else module
        self._pictures, self._device = pictures, device
        self.module, self.dtype = module, dtype
        self.traits = prepare(module)
        self.max_length = max_length or min(2048, self.traits.context or 2048)
        self.lengths = tuple({self.max_length, min(min_length or self.max_length, self.max_length)})
        self._chunk = default_chunk_tokens(device, self.traits.outputs)
        self._count = cache(self._counted)
        (self._runner,) = runners_in(module)
        layout = Layout.FLAT if attends_through_interface(self._runner.model) else Layout.ISOLATED
        self._runner.assume(Strategy(layout, varlen=device == "cuda", fused=True, tiles=True))
        hosted = budget.has_host(torch.device(device))
        self.memory_plan = budget.memory_plan_for(module, sys.maxsize if hosted else 0, hosted)

    def peak(self, level: MemoryLevel, tokens: int, lengths: tuple[int, ...], in_4bit: bool = False) -> int:
        """Of a pass full of examples of one of these `lengths`; without any, of one example."""
        level, in_4bit = level._replace(host_embedding=False), in_4bit and bool(_stacks(self.module))
        text = max(self._count(level, tokens, min(length, tokens), in_4bit) for length in lengths or [tokens])
        if not self._pictures or (sight := self.traits.sight) is None:
            return text
        shown = min(tokens, sum(self._pictures) * (-(-tokens // self.max_length) if lengths else 1))
        at_once = min(shown, max(*self._pictures, TOKENS_AT_A_TIME.get(self._device, TOKENS_AT_A_TIME["other"])))
        working, kept = towers.bytes_per_token(sight, self._runner.model.config, self.dtype.itemsize)
        if not towers.learns(self._runner.model):
            return max(text, at_once * working)
        return text + (at_once if level.recomputed else shown) * kept

    def logit_bytes(self, tokens: int) -> int:
        width, size = 0 if self.traits.pooled else self.traits.outputs or 0, self.dtype.itemsize
        return min(tokens, self._chunk) * width * (4 + size * (1 + (size < 4)))

    def added_work(self, level: MemoryLevel) -> float:
        """A frozen matrix takes two products, a trained one three, and a recomputed one another."""
        model: PreTrainedModel = self._runner.model
        layers = [weight for layer in layers_of(model) for weight in layer.parameters() if weight.ndim > 1]
        head = [] if (table := model.get_output_embeddings()) is None else [table.weight]
        chosen = getattr(text_config(model), "num_experts_per_tok", None)
        used = {weight: weight.numel() for weight in layers + head}
        used |= {stack: stack[:chosen].numel() for stack in _stacks(model)}
        products = sum((2 + weight.requires_grad) * used[weight] for weight in layers + head)
        again = sum(used[weight] for weight in layers) * level.recomputed
        return again / self.memory_plan.layers / products if again else 0

    @cached_property
    def quantised(self) -> list[nn.Parameter]:
        """What QLoRA holds in 4 bits."""
        layers = [layer.get_base_layer() for layer in self.module.modules() if isinstance(layer, LoraLayer)]
        layers += filter(_is_frozen, unwrap(self.module).base_model.modules())
        tower = towers.tower_parts(self.module) if self._pictures else {}
        whole = {weight for part in tower.values() for weight in part.parameters()}
        return [*{layer.weight for layer in layers} - whole, *_stacks(self.module)]

    @property
    def unpacked_bytes(self) -> int:
        """One of those matrices is unpacked for the moment of its matmul."""
        sizes = (one.nbytes if one.ndim == 2 else one[0].nbytes + one.numel() * SCALE_BYTES for one in self.quantised)
        return int(max(sizes))

    @cached_property
    def _counter(self) -> Counter:
        return Counter(self.module)

    def _counted(self, level: MemoryLevel, tokens: int, length: int, in_4bit: bool) -> int:
        scores = self.traits.label_per_output and self.traits.pooled
        record = {"input_ids": [5], "labels": [0] * ((self.traits.outputs or 1) if scores else 1)}
        example = stretched(schema_for(self.traits).parse(record, 0), length)
        examples = worst_pack(example, tokens) if length < tokens or not self.traits.has_decoder else [example]
        pack = Pack(examples, options=RunOptions(self._chunk, MemoryPlan.only(level)))

        def step() -> None:
            with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
                loss = self.module(**row_tensors(pack, self.traits), pack=pack, pack_request=Request())["loss"]
            loss.backward()

        try:
            return self._counter.peak(step, savings_of(self._runner.model, level), in_4bit)
        except Exception as error:  # a model's own code may raise anything
            raise ValueError(
                f"This model's forward pass cannot be counted without its values ({_briefly(error)}). "
                "PackingTrainer still finds the pass size by trying on the GPU."
            ) from error


def _stacks(model: nn.Module) -> list[nn.Parameter]:
    return [part.get_parameter(stack) for part in model.modules() if is_stacked(part) for stack in stacks_of(part)]


def _is_frozen(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not layer.weight.requires_grad


class _Estimate:
    """Of one method. Without experts, LoRA and QLoRA have the same passes, and share their counts."""

    def __init__(self, model: MetaModel, method: str, *, optim: str, usable: int) -> None:
        self.model, self._method, self._memory_plan = model, method, model.memory_plan
        self._peak = partial(model.peak, in_4bit=method == "qlora")
        trained = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
        gradients = tensor_bytes(trained)
        adapters = 0 if method == "full" else gradients
        weights = tensor_bytes([*model.module.parameters(), *model.module.buffers()]) - adapters
        self._quantised = model.quantised if method == "qlora" else []
        self._unpacked = model.unpacked_bytes if method == "qlora" else 0
        weights += int(sum(map(torch.numel, self._quantised)) * NF4_BYTES) - tensor_bytes(self._quantised)
        self._held = Held(weights, adapters, gradients, state_bytes(optim, model.module, trained))
        self._usable, self._in_host = usable, 0
        self.spread: str | None = None

    def over(self, cards: int, spread: str, as_computed: Callable[[], MetaModel]) -> "_Estimate":
        """Beyond DDP, passes run on weights `as_computed`, of which autocast makes no copies."""
        new, itemsize, most = copy.copy(self), self.model.dtype.itemsize, self._memory_plan.levels[-1]
        new.spread = spread
        if spread != DDP and self._method == "full":
            new._peak = partial(as_computed().peak)
        if spread == ZERO_2:
            new._held = self._held.under_zero_2(cards, itemsize)
        elif spread != DDP:
            new._memory_plan = MemoryPlan.of(most.recomputed, most.offloaded, most.tiled)  # a sharded embedding stays
            shards, whole = self._held.shards(cards, self._quantised)
            if spread == IN_RAM:
                shards, new._in_host = Held(0, 0, 0, 0), sum(shards)
            gathered = gathered_bytes(self.model.module, self._quantised, itemsize)
            new._held = shards._replace(weights=shards.weights + whole + gathered)
        return new

    def holds(self, tokens: int) -> bool:
        level = self._memory_plan.levels[-1]
        return self._left(level) > 0 and self._peak(level, tokens, ()) <= self._left(level)

    def row(self, checkpointing: bool, tokens: int | None) -> FitRow:
        level = MemoryLevel(self._memory_plan.layers if checkpointing else 0)
        most = self._most(level, self.model.lengths, LARGEST_PASS)
        shown = tokens or most or SMALLEST_PASS
        live = self._peak(level, shown, self.model.lengths) if tokens or self._left(level) > 0 else 0
        logits = min(live, self.model.logit_bytes(shown))
        return FitRow(self._method, checkpointing, most, shown, *self._held, live - logits + self._unpacked, logits)

    def longest(self) -> Longest:
        context = self.model.traits.context or LONGEST_EXAMPLE
        tokens = self._most(self._memory_plan.levels[-1], (), context)
        return self.example(tokens, fills=tokens < context)

    def example(self, tokens: int, fills: bool = False) -> Longest:
        def share(level: MemoryLevel, tokens: int) -> float:
            return self._peak(level, tokens, ()) / left if (left := self._left(level)) > 0 else inf

        if not tokens:
            return Longest(self._method, 0, "", 0, 0, 0.0)
        levels = self._memory_plan.levels
        level = levels[budget.cheapest([share], self._memory_plan, tokens, len(levels) - 1 if fills else 0) or 0]
        total = self._usable - self._left(level) + self._peak(level, tokens, ())
        host = budget.host_bytes(self.model.module, level, tokens) + self._in_host
        described = level.describe(self._memory_plan.layers)
        return Longest(self._method, tokens, described, total, host, self.model.added_work(level), self.spread)

    def _left(self, level: MemoryLevel) -> int:
        moved = budget.host_bytes(self.model.module, level._replace(offloaded=0), 0)
        return self._usable - sum(self._held) - self._unpacked + moved

    def _most(self, level: MemoryLevel, lengths: tuple[int, ...], high: int) -> int:
        if (left := self._left(level)) <= 0:
            return 0
        peak, low = partial(self._peak, level, lengths=lengths), min(SMALLEST_PASS, high)
        far = min(high, 16 * PROBE if level.offloaded else 4 * PROBE if level.recomputed else PROBE // 2)
        if peak(far) <= left and far == high:
            return high
        # Long passes are dominated by what grows with the tokens, so a line through two of them is nearly right.
        guess, slope = far, max(1, peak(far) / far)
        for _ in range(2):
            last, guess = guess, max(low, min(high, int((guess + (left - peak(guess)) / slope) * (1 - PRECISION / 4))))
            slope = slope if guess == last else max(1, (peak(guess) - peak(last)) / (guess - last))
            if peak(guess) <= left and (guess == high or peak(guess) + slope * guess * PRECISION > left):
                return guess
        if guess < 2 * low and peak(guess) > left:  # a recurrence's memory is in steps there, which cost many trials
            return low if peak(low) <= left else 0
        if peak(guess) <= left:
            return most_tokens(peak, left, guess, high)
        return most_tokens(peak, left, far if guess > far and peak(far) <= left else low, guess)
