"""The models and the tokenised examples that every contender gets."""

import copy
import random
from typing import Any, NamedTuple

import torch
import transformers
from peft import LoraConfig, get_peft_model

from hf_pack import load_examples
from hf_pack.core.traits import Task, Traits
from hf_pack.data.options import DataOptions
from hf_pack.data.shapes import Columns
from hf_pack.data.source import Corpus
from hf_pack.objectives.usual import schema_for

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MAX_LENGTH = 1024
OURS = "hf_pack"
GROUPED = "hf_pack + group_by_prefix"
PASSAGE_WORDS, QUESTIONS = 220, 5


class SetUp(NamedTuple):
    name: str
    batch_size: int  # examples; for TRL, rows. Accumulation makes up the rest of an update.


class Workload(NamedTuple):
    title: str
    file: str
    examples: int
    per_update: int
    set_ups: tuple[SetUp, ...]
    model: str = SMOLLM
    task: Task = Task.CAUSAL
    rivals_examples: int | None = None  # fewer, where the examples all cost a rival the same


def _set_ups(ours: str = OURS, size: int = 1, **rivals: tuple[int, ...]) -> tuple[SetUp, ...]:
    """At a batch size of 1 the stock set-ups are all the same run, so only "padded" has it."""
    return SetUp(ours, size), *(SetUp(name, own) for name, sizes in rivals.items() for own in sizes)


WORKLOADS = {
    "shared": Workload("A shared prompt (Banking77)", "banking77_train.csv", 16, 16, _set_ups(padded=(1, 2))),
    "passages": Workload(
        "Five questions per passage (Wikipedia)",
        "wiki_demo.txt",
        80,
        16,
        _set_ups(GROUPED, padded=(1,), group_by_length=(2, 4)),
        rivals_examples=16,
    ),
    "dolly": Workload(
        "Short instructions (Dolly)",
        "dolly_hhrlhf_small.jsonl",
        16,
        16,
        _set_ups(padded=(1,), group_by_length=(2, 4, 8), batch_rebalance=(2,), flattening=(2,), TRL=(1,)),
    ),
    "proteins": Workload(
        "Proteins (E. coli)",
        "ecoli_k12_uniprot.fasta",
        48,
        16,
        _set_ups(size=16, padded=(1,), group_by_length=(2, 4, 8)),
        "facebook/esm2_t6_8M_UR50D",
        Task.MASKED,
    ),
    "intents": Workload(
        "Short sentences (Banking77)",
        "banking77_train.csv",
        256,
        64,
        _set_ups(size=64, group_by_length=(32, 64), batch_rebalance=(32,)),
        "distilbert/distilbert-base-uncased",
        Task.SEQUENCE,
    ),
    "gsm8k": Workload(
        "Loss on every token (GSM8K)", "gsm8k_test.jsonl", 16, 16, _set_ups(padded=(1,), group_by_length=(2, 4))
    ),
}
HEADLINES = ("shared", "passages", "dolly", "proteins", "intents")


def load_model(workload: Workload, lora: bool = True) -> Any:
    """A causal LM gets LoRA r=16 on all linear layers; an encoder trains all its weights."""
    torch.manual_seed(0)
    if workload.task is Task.MASKED:
        return transformers.AutoModelForMaskedLM.from_pretrained(workload.model, dtype="float32")
    if workload.task is Task.SEQUENCE:
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            workload.model, dtype="float32", num_labels=77
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype="float32")
    return (
        get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")) if lora else model
    )


def twin(model: Any) -> Any:
    """New modules around the same weights, so that no run inherits what another did to the model."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def load_tokenizer(workload: Workload) -> Any:
    chats = workload.model == SMOLLM  # the same vocabulary, with a chat template
    return transformers.AutoTokenizer.from_pretrained(workload.model + "-Instruct" * chats)


def tokenise(name: str, path: str, max_length: int | None = MAX_LENGTH) -> list[dict[str, Any]]:
    """The whole file, shuffled and cut to `max_length`."""
    workload, records = WORKLOADS[name], list(load_examples(path))
    labels = sorted({record["category"] for record in records if "category" in record})
    if name == "shared":
        listing = f"Classify the customer's message. The intents are: {', '.join(labels)}.\n\nMessage: "
        records = [
            {"prompt": f"{listing}{record['text']}\nIntent:", "completion": f" {record['category']}"}
            for record in records
        ]
    random.Random(0).shuffle(records := _questions(records, workload.examples) if name == "passages" else records)
    traits = Traits(
        workload.task,
        outputs=len(labels) if name == "intents" else None,
        label2id={label: at for at, label in enumerate(labels)},
    )
    preparation = DataOptions(
        schema_for(traits),
        load_tokenizer(workload),
        Columns(),
        max_length,
        "truncate",
        name != "gsm8k",
        "plain",
        progress=False,
    )
    corpus = Corpus(records, preparation)
    return [
        {"input_ids": own.input_ids.tolist()} | ({} if own.labels is None else {"labels": own.labels.tolist()})
        for own in corpus
    ]


def _questions(articles: list[dict[str, str]], count: int) -> list[dict[str, str]]:
    """For a passage of each article, questions that are made by rule: which words follow these?"""
    passages = [words[:PASSAGE_WORDS] for own in articles if len(words := own["text"].split()) >= PASSAGE_WORDS]
    return [
        {
            "prompt": f'{" ".join(words)}\n\nQuestion: What follows "{" ".join(words[at : at + 4])}"?\nAnswer:',
            "completion": " " + " ".join(words[at + 4 : at + 9]),
        }
        for words in passages[: count // QUESTIONS]
        for at in range(10, PASSAGE_WORDS, PASSAGE_WORDS // QUESTIONS)
    ]


def count_tokens(examples: list[dict[str, Any]]) -> int:
    return sum(len(example["input_ids"]) for example in examples)
