"""Training by hf_pack and by its alternatives, side by side.

    python -m benchmarks.training --data FILE [--workload dolly]

measures speed and peak memory on a file of your own, at the same examples per update.
"""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from benchmarks import harness, workloads
from benchmarks.harness import GIB, OURS, Run, SetUp, contest_in_processes, isolated, quiet_folder
from benchmarks.rivals import Contender, Epoch, timed
from benchmarks.workloads import DOLLY, WORKLOADS, Record, count_tokens, length, load_model, load_tokenizer, tokenise
from hf_pack import DataCollatorForPacking, PackingArguments, PackingTrainer, load_examples
from hf_pack.attention import portable
from hf_pack.finetuning import Job
from hf_pack.model import fusing
from hf_pack.training.counting import allocator_peak, tensor_bytes

MEMORY_LIMIT = 2 * GIB
# Every how many layers a rival recomputes, to stay within that limit.
RECOMPUTING = {"": 0, ", every other layer": 2, ", checkpointing": 1}

UNCHUNKED = "attention per example"
SWITCHES_OFF: dict[str, Any] = {
    "+ grouped attention calls": mock.patch.dict(portable.CALL_COST, cpu=-1),
    "+ folded LoRA": mock.patch.object(fusing, "_adapter", lambda layer: None),
    "+ fused gated MLP": mock.patch.dict(fusing.ACTIVATIONS, clear=True),
    "+ fused norms": mock.patch.object(fusing, "_norm_forward", lambda forward, norm, x: forward(x)),
}
TECHNIQUES = [UNCHUNKED, "+ chunked head", *SWITCHES_OFF]


class DataFile(NamedTuple):
    name: str
    flags: str
    record_of: Callable[[str], Record]  # a text as one more of its records


FILES = {
    "Dolly": DataFile(DOLLY.file, "--pair_format plain", lambda text: {"prompt": text, "response": text[:2000]}),
    "Glaive": DataFile(
        workloads.GLAIVE_FILE,
        "",
        lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": text[:2000]}]},
    ),
    "Banking77": DataFile(
        "banking77_train.csv",
        "--prompt_column text --completion_column category",
        lambda text: {"text": text, "category": "card_arrival"},
    ),
}
ALL_WEIGHTS = "--no_lora --learning_rate 5e-5"
# The model, the data, further flags, and the examples per update.
SWEEPS = [
    ("distilbert/distilgpt2", "Banking77", "", (2, 4)),
    ("random", "Banking77", "", (2, 4, 8, 16, 32)),
    ("random", "Dolly", "", (2, 4, 8)),
    ("random", "Glaive", "", (2, 4, 8)),
    ("random", "Banking77", ALL_WEIGHTS, (2, 4, 8)),
    ("random", "Banking77", f"{ALL_WEIGHTS} --num_train_epochs 4", (2, 4, 8)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="a file of the workload's kind")
    parser.add_argument("--workload", default="dolly", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=harness.ROUNDS)
    parser.add_argument("--save", action="store_true", help="replace the published result")
    options = parser.parse_args()
    result = compare(options.workload, options.data, options.repeats)
    if options.save:
        harness.save(options.workload, result)
    print(json.dumps(result, indent=1))


def compare(name: str, file: Path, rounds: int = harness.ROUNDS) -> list[Run]:
    workload = WORKLOADS[name]
    return contest_in_processes(workload.set_ups, partial(Epoch.on_cpu, workload, tokenise(name, file)), rounds)


def long_tail(folder: Path, count: int = 12, context: int = 8192) -> Run:
    """Within a memory limit, on conversations of which a few are long. A batch of 1 needs least, and pads nothing."""
    everything = [chat for chat in tokenise("dolly", folder / workloads.GLAIVE_FILE, None) if length(chat) <= context]
    sample = workloads.spread_sample(everything, count)
    sample[sample.index(max(sample, key=length))] = max(everything, key=length)
    names = [OURS, *(rival + suffix for rival in ("stock", "TRL") for suffix in RECOMPUTING)]
    runs = contest_in_processes([SetUp(name, 1) for name in names], partial(LimitedEpoch, sample))
    return {"lengths": sorted(map(length, sample)), "runs": runs}


class LimitedEpoch:
    """Each call trains one update, if the longest example stays within `MEMORY_LIMIT`."""

    def __init__(self, examples: list[Record], set_up: SetUp) -> None:
        rival = set_up.name.partition(",")[0]
        arguments: dict[str, Any] = {}
        if every := RECOMPUTING[set_up.name.removeprefix(rival)]:
            arguments = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"every_n_layers": every}}
        if rival != "stock":
            arguments["max_length"] = None
        self.contender = Contender(
            SetUp({"stock": "padded", "TRL": "unpacked TRL"}.get(rival, OURS), 1),
            load_model(),
            load_tokenizer(),
            arguments=arguments,
            packing={"memory_limit": str(MEMORY_LIMIT)},
        )
        self.examples = examples
        weights = list(self.contender.model.parameters())
        held = tensor_bytes(weights) + 3 * tensor_bytes(weight for weight in weights if weight.requires_grad)
        with quiet_folder() as folder:  # this is the warm-up too
            self.peak = held + allocator_peak(self._trainer([max(examples, key=length)], folder).train)

    def __call__(self) -> Run:
        result = {"tensors_gib": self.peak / GIB}
        if self.peak > MEMORY_LIMIT:
            return result
        with quiet_folder() as folder:
            trainer = self._trainer(self.examples, folder)
            trainer.add_callback(layers := _Layers())
            result |= timed(trainer, self.examples)
        return result | {"forwards": layers.tokens / result["tokens"]}

    def _trainer(self, examples: list[Record], folder: str) -> transformers.Trainer:
        self.contender.model.zero_grad()
        return self.contender.with_new_modules(gradient_accumulation_steps=len(examples)).trainer(examples, folder)


class _Layers(transformers.TrainerCallback):
    """Counts the tokens that go forward through an average layer."""

    tokens = 0.0

    def on_train_begin(self, *args: Any, model: transformers.PreTrainedModel, **kwargs: Any) -> None:
        layers = model.get_decoder().layers

        def count(module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
            self.tokens += inputs[0].shape[:2].numel() / len(layers)

        for layer in layers:
            layer.input_layernorm.register_forward_pre_hook(count)


def techniques(folder: Path) -> Run:
    """One technique after another on one pack. They take turns in one process, so that small gains can be told."""
    examples: list[Record] = []
    for example in tokenise("dolly", folder / DOLLY.file):
        if count_tokens([*examples, example]) <= workloads.MAX_LENGTH:
            examples.append(example)
    return isolated(partial(_compare_techniques, examples))


def _compare_techniques(examples: list[Record], rounds: int = 7) -> Run:
    loaded = load_model().train()
    passes = {}
    for name in TECHNIQUES:
        model = workloads.twin(loaded)  # a model's rewiring is worked out once
        passes[name] = partial(_pass_with, name, model, DataCollatorForPacking(model=model)(examples))
        passes[name]()  # warm-up and verification
    tokens = count_tokens(examples)
    rows = {}
    for name, times in harness.time_in_turns(passes, rounds).items():
        peak = allocator_peak(passes[name])
        with harness.Operators() as operators:
            passes[name]()
        runs = [{"speed": tokens / seconds} for seconds in times]
        rows[name] = {"runs": runs, "peak_gib": peak / GIB, "operators": operators.count}
    return {"examples": len(examples), "tokens": tokens, "rounds": rounds, "rows": rows}


def _pass_with(technique: str, model: transformers.PreTrainedModel, batch: Record) -> None:
    """Forward and backward, with the techniques up to this one."""
    with ExitStack() as stack:
        for name, switch in SWITCHES_OFF.items():
            if TECHNIQUES.index(name) > TECHNIQUES.index(technique):
                stack.enter_context(switch)
        if technique == UNCHUNKED:
            logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
            torch.nn.functional.cross_entropy(logits[0, :-1], batch["labels"][0, 1:]).backward()
        else:
            model(**batch).loss.backward()


def update_sizes(folder: Path) -> list[Run]:
    """What the size of an update does to the held-out loss."""
    results = []
    for model, name, flags, sizes in SWEEPS:
        with quiet_folder() as scratch:
            path = _save_random_model(scratch) if model == "random" else model
            data = ["--dataset", str(folder / FILES[name].name), *FILES[name].flags.split()]
            words = ["--model_name_or_path", path, *data, *flags.split(), "--per_device_train_batch_size"]
            runs = [{"examples": size} | _command([*words, str(size)]) for size in sizes]
        results.append({"model": model, "data": name, "flags": flags, "runs": runs})
    return results


def default_batches(folder: Path) -> list[Run]:
    """Where the default batches end, also when the first record is long."""
    return [_default_batches(folder, name, long) for name in FILES for long in (False, True)]


def _default_batches(folder: Path, name: str, long: bool) -> Run:
    with quiet_folder() as scratch:
        file = folder / FILES[name].name
        if long:
            records = [FILES[name].record_of((folder / "wiki_demo.txt").read_text()[:18_000]), *load_examples(file)]
            file = Path(scratch, "data.jsonl")
            file.write_text("\n".join(map(json.dumps, records)))
        words = [
            "--model_name_or_path",
            _save_random_model(scratch),
            "--dataset",
            str(file),
            *FILES[name].flags.split(),
        ]
        commands = {"command": _command(words), "ratio 1": _command([*words, "--packing_ratio", "1"])}
        return {"data": name, "long": long} | _both_trainers(words) | commands


def _save_random_model(folder: str) -> str:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": workloads.SMALL_VOCABULARY, "max_position_embeddings": 16_384}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **workloads.SPECIAL_IDS)).save_pretrained(folder)
    workloads.small_tokenizer().save_pretrained(folder)
    return folder


def _command(words: list[str]) -> Run:
    """`hf-pack train` with these flags."""
    with quiet_folder() as folder:
        job = Job([*words, "--output_dir", folder, "--save_strategy", "no", "--disable_tqdm", "true"])
        return _held_out_loss(_trainer_of(job))


def _both_trainers(words: list[str]) -> Run:
    """One epoch on all weights, with otherwise default arguments, on the command's examples and held-out part."""
    with quiet_folder() as folder:
        job = Job([*words, "--no_lora", "--output_dir", folder])
        reader = _trainer_of(job)
        train = workloads.as_records(reader.get_train_dataloader().source)  # type: ignore[arg-type]
        held_out = workloads.as_records(reader.get_eval_dataloader().source)  # type: ignore[arg-type]
        options: dict[str, Any] = {"output_dir": folder, "num_train_epochs": 1, "disable_tqdm": True}
        collator = transformers.DataCollatorForSeq2Seq(job.tokenizer)
        stock = transformers.Trainer(job.load_model(), transformers.TrainingArguments(**options), collator, train)
        updates = stock.train().global_step
        ours = PackingTrainer(job.load_model(), PackingArguments(**options), train_dataset=train, eval_dataset=held_out)
        # The stock evaluation would give a mean of batch means.
        loss = PackingTrainer(stock.model, PackingArguments(folder)).evaluate(held_out)["eval_loss"]
        return {"stock": {"updates": updates, "loss": loss}, "trainer": _held_out_loss(ours)}


def _trainer_of(job: Job) -> PackingTrainer:
    data = {"train_dataset": job.train_dataset, "eval_dataset": job.eval_dataset, "processing_class": job.tokenizer}
    return PackingTrainer(job.load_model(), job.args, **data, peft_config=job.adapters)


def _held_out_loss(trainer: PackingTrainer) -> Run:
    return {"updates": trainer.train().global_step, "loss": trainer.evaluate()["eval_loss"]}


if __name__ == "__main__":
    main()
