"""What every stage works with: a device, a deadline, and models and a tokenizer that need no download."""

import argparse
import copy
import importlib.util
import inspect
import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.shapes import SHAPES
from hf_pack.core.machine import has_bf16
from hf_pack.core.text import GIB

Result = dict[str, Any]
CAP = 24 * GIB
SMALL, LARGE = "Llama-3.2-1B", "Llama-3.1-8B"
NO_BITSANDBYTES = "bitsandbytes is not installed"
OUT_OF_TIME = "out of time; raise --minutes"
TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Bench:
    miniature: bool
    deadline: float  # of `time.monotonic`

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.miniature else torch.device("cuda", 0)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.miniature or has_bf16() else torch.float16

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def config(self, shape: str) -> Any:
        config = copy.deepcopy(SHAPES[shape])
        config.update({"use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2})
        config.update(TINY if self.miniature else {})
        if hasattr(config, "layer_types"):
            config.layer_types = config.layer_types[: config.num_hidden_layers]
        return config

    def model(self, shape: str, quantised: bool = False) -> Any:
        torch.manual_seed(0)
        with torch.device("cpu") if quantised else self.device:  # unpacked, it may not fit the card
            model = transformers.AutoModelForCausalLM.from_config(self.config(shape), dtype=self.dtype)
        if quantised:
            self._quantise(model)
            model.to(self.device)
        return model.requires_grad_(False)

    def _quantise(self, model: Any) -> None:
        """NF4 with double quantisation, as `--load_in_4bit` gives, but in place: that needs a file to load."""
        from bitsandbytes.nn import Linear4bit, Params4bit

        names = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
        for name in names:
            weight = model.model.get_submodule(name).weight.data
            layer = Linear4bit(weight.shape[1], weight.shape[0], False, self.dtype, quant_type="nf4", device="meta")
            layer.weight = Params4bit(weight, False, quant_type="nf4", module=layer).to(self.device)
            model.model.set_submodule(name, layer)
        model.is_loaded_in_4bit = True  # PEFT chooses its layers by this


def has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def tokenizer() -> Any:
    """Byte-level BPE, learned from a file of the standard library."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"], initial_alphabet=alphabet, special_tokens=specials, show_progress=False
    )
    backend.train_from_iterator([inspect.getsource(argparse)], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
