"""The dimensions of well-known models, so that they can be built without a download."""

from typing import Any

from transformers import AutoConfig


def _shape(
    family: str, vocab: int, hidden: int, inner: int, layers: int, heads: int, context: int, **others: Any
) -> Any:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return AutoConfig.for_model(family, **sizes, num_attention_heads=heads, max_position_embeddings=context, **others)


_QWEN: dict[str, Any] = {"num_key_value_heads": 8, "head_dim": 128}
_ESM: dict[str, Any] = {
    "position_embedding_type": "rotary",
    "token_dropout": True,
    "mask_token_id": 32,
    "pad_token_id": 1,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
SHAPES = {
    "Llama-3.2-1B": _shape(
        "llama", 128_256, 2048, 8192, 16, 32, 131_072, num_key_value_heads=8, tie_word_embeddings=True
    ),
    "Llama-3.1-8B": _shape("llama", 128_256, 4096, 14_336, 32, 32, 131_072, num_key_value_heads=8),
    "Mistral-7B": _shape("mistral", 32_768, 4096, 14_336, 32, 32, 32_768, num_key_value_heads=8, sliding_window=None),
    "Qwen3-8B": _shape("qwen3", 151_936, 4096, 12_288, 36, 32, 40_960, **_QWEN),
    "Qwen3-14B": _shape("qwen3", 151_936, 5120, 17_408, 40, 40, 40_960, **_QWEN),
    "Qwen3-32B": _shape("qwen3", 151_936, 5120, 25_600, 64, 64, 40_960, **_QWEN),
    "XLM-R large": _shape("xlm-roberta", 250_002, 1024, 4096, 24, 16, 514, type_vocab_size=1),
    "XLM-R XL": _shape("xlm-roberta-xl", 250_880, 2560, 10_240, 36, 32, 514),
    "ESM-2 650M": _shape("esm", 33, 1280, 5120, 33, 20, 1026, **_ESM),
    "ESM-2 3B": _shape("esm", 33, 2560, 10_240, 36, 40, 1026, **_ESM),
}
