"""The passes of a model that has no weights, counted on fake tensors."""

import copy
import sys
from functools import cache, cached_property
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers import PreTrainedConfig

from hf_pack.core.ladder import Ladder, Rung
from hf_pack.core.pack import Pack
from hf_pack.core.row import row_tensors
from hf_pack.data.overlong import stretched
from hf_pack.model.adapters import add_adapters
from hf_pack.model.auto import auto_class
from hf_pack.model.call import Layout, Strategy
from hf_pack.model.chunked import default_chunk_tokens
from hf_pack.model.recompute import layers_of, savings_of
from hf_pack.model.runner import runners_in
from hf_pack.model.verification.verify import attends_through_interface
from hf_pack.objectives.usual import schema_for
from hf_pack.training.forward import Request, prepare
from hf_pack.training.memory import plan
from hf_pack.training.memory.counting import Counter
from hf_pack.training.memory.gauges import on_ladder
from hf_pack.training.memory.search import worst_pack


class Weightless:
    def __init__(
        self, module: nn.Module, dtype: torch.dtype, lengths: tuple[int | None, int | None], device: str
    ) -> None:
        """`lengths` are those of the longest and of the shortest examples."""
        self.module, self._dtype, self.traits = module, dtype, prepare(module)
        self.max_length = lengths[0] or min(2048, self.traits.context or 2048)
        self.lengths = tuple({self.max_length, min(lengths[1] or self.max_length, self.max_length)})
        self._chunk, self._count = default_chunk_tokens(device, self.traits.outputs), cache(self._counted)
        (self._runner,) = runners_in(module)
        layout = Layout.FLAT if attends_through_interface(self._runner.model) else Layout.ISOLATED
        self._runner.assume(Strategy(layout, varlen=device == "cuda", fused=True, tiles=True))
        hosted = plan.has_host(torch.device(device))
        self.ladder = plan.ladder_for(module, sys.maxsize * hosted, hosted)

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        lora: LoraConfig | None,
        dtype: torch.dtype,
        lengths: tuple[int | None, int | None],
        device: str,
        task: str | None = None,
        trust_remote_code: bool = False,
    ) -> "Weightless":
        """Frozen weights are in `dtype`, and trained ones in fp32."""
        options = {"dtype": dtype if lora else torch.float32, "trust_remote_code": trust_remote_code}
        with torch.device("meta"):
            model = auto_class(config, task).from_config(copy.deepcopy(config), **options)
            model = add_adapters(model, lora, True) if lora else model
        return cls(model, dtype, lengths, device)

    def peak(self, rung: Rung, tokens: int, lengths: tuple[int, ...]) -> int:
        """Of a pass full of examples of one of these `lengths`; without any, of one example."""
        rung = rung._replace(host_embedding=False)
        return max(self._count(rung, tokens, min(length, tokens)) for length in lengths or [tokens])

    def logit_bytes(self, tokens: int) -> int:
        width, size = 0 if self.traits.pooled else self.traits.outputs or 0, self._dtype.itemsize
        return min(tokens, self._chunk) * width * (4 + size * (1 + (size < 4)))

    def added_work(self, rung: Rung) -> float:
        """A frozen matrix takes two products, a trained one three, and a recomputed one another."""
        model: Any = self._runner.model
        layers = [weight for layer in layers_of(model) for weight in layer.parameters() if weight.ndim > 1]
        head = [] if (table := model.get_output_embeddings()) is None else [table.weight]
        products = sum((2 + weight.requires_grad) * weight.numel() for weight in layers + head)
        return rung.recomputed and sum(map(torch.numel, layers)) * rung.recomputed / self.ladder.layers / products

    @cached_property
    def _counter(self) -> Counter:
        return Counter(self.module)

    def _counted(self, rung: Rung, tokens: int, length: int) -> int:
        scores = self.traits.label_per_output and self.traits.pooled
        record = {"input_ids": [5], "labels": [0] * ((self.traits.outputs or 1) if scores else 1)}
        example = stretched(schema_for(self.traits).parse(record, 0), length)
        pack = Pack(
            worst_pack(example, tokens) if length < tokens or not self.traits.has_decoder else [example],
            chunk_tokens=self._chunk,
        )

        def step() -> None:
            with torch.autocast("cpu", self._dtype, enabled=self._dtype != torch.float32):
                loss = self.module(**row_tensors(pack, self.traits), pack=pack, pack_request=Request())["loss"]
            loss.backward()

        try:
            with on_ladder(self.module, Ladder.only(rung)):
                return self._counter.peak(step, savings_of(self._runner.model, rung))
        except RuntimeError as error:
            raise ValueError(
                f"This model's forward pass depends on its values, so it cannot be counted ({str(error)[:80]}). "
                "PackingTrainer still finds the pass size by trying on the GPU."
            ) from error
