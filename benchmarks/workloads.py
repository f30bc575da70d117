"""The models and the examples that every set-up gets."""

import argparse
import copy
import inspect
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.harness import OURS, SetUp
from hf_pack import load_examples
from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.source import Corpus
from hf_pack.model.adapters import add_adapters
from hf_pack.objectives.usual import schema_for

Record = dict[str, Any]

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
HYBRID = "A Qwen3.5 of 8 layers and width 1,024, with random weights and SmolLM2's vocabulary"
GROUPED = "hf_pack + group_by_prefix"
WITH_ONEDNN = "hf_pack + oneDNN"  # as it comes, on an AMD processor
GLAIVE_FILE = "glaive_toolcall_sharegpt.json"
CAUSAL = Traits(Task.CAUSAL)
MAX_LENGTH = 1024
PASSAGE_WORDS = 220
QUESTIONS = 5  # to a passage
SMALL_VOCABULARY = 512
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # of `small_tokenizer`
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


class Workload(NamedTuple):
    title: str
    file: str
    rivals: dict[str, tuple[int, ...]]  # batch sizes. At 1 all stock set-ups are the same run, so only "padded" has it.
    ours: SetUp = SetUp(OURS, 1)
    examples: int = 16
    per_update: int = 16
    model: str = SMOLLM
    task: Task = Task.CAUSAL
    rivals_examples: int | None = None  # fewer, where the examples all cost a rival the same
    also: tuple[SetUp, ...] = ()  # more of hf_pack's

    @property
    def set_ups(self) -> list[SetUp]:
        return [self.ours, *self.also, *(SetUp(name, size) for name, sizes in self.rivals.items() for size in sizes)]


WORKLOADS = {
    "shared": Workload("A shared prompt (Banking77)", "banking77_train.csv", {"padded": (1, 2)}, rivals_examples=4),
    "passages": Workload(
        "Five questions per passage (Wikipedia)",
        "wiki_demo.txt",
        rivals={"padded": (1,), "group_by_length": (2, 4)},
        ours=SetUp(GROUPED, 1),
        examples=80,
        rivals_examples=8,
    ),
    "dolly": Workload(
        "Short instructions (Dolly)",
        "dolly_hhrlhf_small.jsonl",
        rivals={"padded": (1,), "group_by_length": (2, 4, 8), "batch_rebalance": (2,), "flattening": (2,), "TRL": (1,)},
        also=(SetUp(WITH_ONEDNN, 1),),
    ),
    "proteins": Workload(
        "Proteins (E. coli)",
        "ecoli_k12_uniprot.fasta",
        rivals={"padded": (1,), "group_by_length": (2, 4, 8)},
        ours=SetUp(OURS, 16),
        examples=48,
        model="facebook/esm2_t6_8M_UR50D",
        task=Task.MASKED,
    ),
    "intents": Workload(
        "Short sentences (Banking77)",
        "banking77_train.csv",
        rivals={"group_by_length": (32, 64), "batch_rebalance": (32,)},
        ours=SetUp(OURS, 64),
        examples=256,
        per_update=64,
        model="distilbert/distilbert-base-uncased",
        task=Task.SEQUENCE,
    ),
    "hybrid": Workload(
        "A shared prompt, on a hybrid", "banking77_train.csv", {"padded": (1, 2)}, model=HYBRID, rivals_examples=4
    ),
    "mixture": Workload(
        "A shared prompt, on a mixture",
        "banking77_train.csv",
        rivals={"padded": (1,)},  # a batch of 2 is slower, and 24 GiB have no room for a third copy of the model
        model="ibm-granite/granite-3.1-1b-a400m-instruct",
        rivals_examples=2,
    ),
    "gsm8k": Workload("Loss on every token (GSM8K)", "gsm8k_test.jsonl", {"padded": (1,), "group_by_length": (2, 4)}),
}
HEADLINES = ("shared", "passages", "dolly", "proteins", "intents")
DOLLY = WORKLOADS["dolly"]
INSTRUCT = DOLLY._replace(model=f"{SMOLLM}-Instruct")


def _shape(family: str, sizes: tuple[int, ...], **others: Any) -> PretrainedConfig:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings"
    return transformers.AutoConfig.for_model(family, **dict(zip(names.split(), sizes, strict=True)), **others)


_GQA = {"num_key_value_heads": 8}
_ESM = {
    "position_embedding_type": "rotary",
    "token_dropout": True,
    "mask_token_id": 32,
    "pad_token_id": 1,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_SMOLVLM_TOWER = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
# Well-known models, so that they can be built without a download.
SHAPES = {
    "Llama-3.2-1B": _shape("llama", (128_256, 2048, 8192, 16, 32, 131_072), **_GQA, tie_word_embeddings=True),
    "Llama-3.1-8B": _shape("llama", (128_256, 4096, 14_336, 32, 32, 131_072), **_GQA),
    "Llama-3.3-70B": _shape("llama", (128_256, 8192, 28_672, 80, 64, 131_072), **_GQA),
    "Mistral-7B": _shape("mistral", (32_768, 4096, 14_336, 32, 32, 32_768), **_GQA, sliding_window=None),
    "Qwen3-8B": _shape("qwen3", (151_936, 4096, 12_288, 36, 32, 40_960), **_GQA, head_dim=128),
    "Qwen3-14B": _shape("qwen3", (151_936, 5120, 17_408, 40, 40, 40_960), **_GQA, head_dim=128),
    "Qwen3-32B": _shape("qwen3", (151_936, 5120, 25_600, 64, 64, 40_960), **_GQA, head_dim=128),
    "Qwen3-30B-A3B": _shape(
        "qwen3_moe",
        (151_936, 2048, 6144, 48, 32, 40_960),
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "gpt-oss-20b": _shape("gpt_oss", (201_088, 2880, 2880, 24, 64, 131_072), **_GQA, num_local_experts=32),
    "Qwen3.5-35B-A3B": transformers.AutoConfig.for_model("qwen3_5_moe_text", max_position_embeddings=262_144),
    "SmolVLM-256M": transformers.Idefics3Config(
        text_config=_shape("llama", (49_280, 576, 1536, 30, 9, 8192), num_key_value_heads=3),
        vision_config=_SMOLVLM_TOWER,
        image_token_id=49_190,
        pad_token_id=2,
        scale_factor=4,
    ),
    "XLM-R large": _shape("xlm-roberta", (250_002, 1024, 4096, 24, 16, 514), type_vocab_size=1),
    "XLM-R XL": _shape("xlm-roberta-xl", (250_880, 2560, 10_240, 36, 32, 514)),
    "ESM-2 650M": _shape("esm", (33, 1280, 5120, 33, 20, 1026), **_ESM),
    "ESM-2 3B": _shape("esm", (33, 2560, 10_240, 36, 40, 1026), **_ESM),
}


def load_model(workload: Workload = DOLLY, lora: bool = True) -> PreTrainedModel:
    """A causal LM gets LoRA; an encoder trains all its weights."""
    torch.manual_seed(0)
    if workload.task is Task.MASKED:
        return transformers.AutoModelForMaskedLM.from_pretrained(workload.model, dtype="float32")
    if workload.task is Task.SEQUENCE:
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            workload.model, dtype="float32", num_labels=77
        )
    if workload.model == HYBRID:
        heads = {"num_key_value_heads": 2, "linear_num_value_heads": 16}
        config = _shape("qwen3_5_text", (49_152, 1024, 3584, 8, 8, 262_144), **heads, tie_word_embeddings=True)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype="float32")
    return with_lora(model) if lora else model


def lora_config(**settings: Any) -> LoraConfig:
    return LoraConfig(r=16, target_modules="all-linear", **settings)


def with_lora(model: PreTrainedModel, **settings: Any) -> PreTrainedModel:
    """Plain PEFT layers, on every linear layer but a mixture's router and experts."""
    return add_adapters(model, lora_config(task_type="CAUSAL_LM", **settings), mixed_precision=False)


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """New modules around the same weights, so that no run inherits what another did to the model."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def load_tokenizer(workload: Workload = DOLLY) -> PreTrainedTokenizerBase:
    """SmolLM2's Instruct model has the same vocabulary, and a chat template."""
    name = f"{SMOLLM}-Instruct" if workload.model in (SMOLLM, HYBRID) else workload.model
    return transformers.AutoTokenizer.from_pretrained(name)


def small_tokenizer() -> PreTrainedTokenizerBase:
    """Byte-level BPE that needs no download: it is learned from a file of the standard library."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SMALL_VOCABULARY,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<pad>", "<s>", "</s>"],
        show_progress=False,
    )
    backend.train_from_iterator([inspect.getsource(argparse)], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def read(records: Iterable[Record], traits: Traits = CAUSAL, **options: Any) -> Corpus:
    """As the trainer reads them, with these `DataOptions`."""
    return Corpus(records, DataOptions(schema_for(traits), progress=False, **options))


def tokenise(name: str, path: Path, max_length: int | None = MAX_LENGTH) -> list[Record]:
    """A whole file as this workload's examples, shuffled and cut to `max_length`."""
    workload = WORKLOADS[name]
    records = list(load_examples(path))
    labels = sorted({record["category"] for record in records if "category" in record})
    if name in ("shared", "hybrid", "mixture"):
        listing = f"Classify the customer's message. The intents are: {', '.join(labels)}.\n\nMessage: "
        records = [
            {"prompt": f"{listing}{record['text']}\nIntent:", "completion": f" {record['category']}"}
            for record in records
        ]
    elif name == "passages":
        records = _questions(records, workload.examples)
    random.Random(0).shuffle(records)
    label_ids = {label: at for at, label in enumerate(labels)}
    corpus = read(
        records,
        Traits(workload.task, outputs=len(labels) if name == "intents" else None, label2id=label_ids),
        tokenizer=load_tokenizer(workload),
        max_length=max_length,
        overlong="truncate",
        completion_only=name != "gsm8k",
        pair_format="plain",
    )
    return as_records(corpus)


def as_records(corpus: Corpus) -> list[Record]:
    rows = ({"input_ids": example.input_ids, "labels": example.labels} for example in corpus)
    return [{name: ids.tolist() for name, ids in row.items() if ids is not None} for row in rows]


def _questions(articles: list[Record], count: int) -> list[Record]:
    """For a passage of each article, questions that are made by rule: which words follow these?"""
    texts = (article["text"].split() for article in articles)
    passages = [words[:PASSAGE_WORDS] for words in texts if len(words) >= PASSAGE_WORDS]
    return [
        {
            "prompt": f'{" ".join(words)}\n\nQuestion: What follows "{" ".join(words[at : at + 4])}"?\nAnswer:',
            "completion": " " + " ".join(words[at + 4 : at + 9]),
        }
        for words in passages[: count // QUESTIONS]
        for at in range(10, PASSAGE_WORDS, PASSAGE_WORDS // QUESTIONS)
    ]


def read_pairs(folder: Path) -> list[Record]:
    """Preference pairs, in TRL's shape."""
    roles = {"human": "user", "gpt": "assistant", "system": "system"}

    def turns(*messages: Record) -> list[Record]:
        return [{"role": roles[message["from"]], "content": message["value"]} for message in messages]

    return [
        {"prompt": turns(*row["conversations"]), "chosen": turns(row["chosen"]), "rejected": turns(row["rejected"])}
        for row in json.loads((folder / "dpo_en_demo.json").read_text())
    ]


def tokenised_pairs(folder: Path) -> list[Record]:
    """Each "pair", with the "input_ids" of both its sides."""
    tokenizer = load_tokenizer()

    def both_sides(pair: Record) -> list[int]:
        chats = (pair["prompt"] + pair[side] for side in ("chosen", "rejected"))
        return [token for chat in chats for token in tokenizer.apply_chat_template(chat)["input_ids"]]

    return [{"input_ids": both_sides(pair), "pair": pair} for pair in read_pairs(folder)]


def length(example: Record) -> int:
    return len(example["input_ids"])


def count_tokens(examples: Iterable[Record]) -> int:
    return sum(map(length, examples))


def spread_sample(everything: list[Record], count: int) -> list[Record]:
    """At evenly spaced ranks of length, so that a few stand for the file; shuffled."""
    return _spread(sorted(everything, key=length), count)


def grouped_sample(everything: list[Record], batch_size: int, tokens: int) -> list[Record]:
    """Batches that `group_by_length` forms on the whole file, spread over the lengths. A sample would pad more."""
    lengths = list(map(length, everything))
    order = get_length_grouped_indices(lengths, batch_size, generator=torch.Generator().manual_seed(0))
    batches = [order[start : start + batch_size] for start in range(0, len(order) - batch_size + 1, batch_size)]
    batches.sort(key=lambda batch: sum(lengths[index] for index in batch))
    count = max(1, round(len(batches) * tokens / sum(lengths)))
    return [everything[index] for batch in _spread(batches, count) for index in batch]


def _spread(ordered: list[Any], count: int) -> list[Any]:
    chosen = [ordered[int((number + 0.5) * len(ordered) / count)] for number in range(count)]
    random.Random(0).shuffle(chosen)
    return chosen
