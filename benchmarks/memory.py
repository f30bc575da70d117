"""Memory: what the fused layers, the losses and evaluation save, and how good the estimate is."""

import gc
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers import PreTrainedModel

from benchmarks import harness, workloads
from benchmarks.harness import GIB, OURS, Run, anonymous_gib, anonymous_peak, isolated_turns, quiet_folder
from benchmarks.workloads import DOLLY, MAX_LENGTH, SMOLLM, Record, count_tokens, load_model, tokenise
from hf_pack import DataCollatorForPacking, Objective, PackingArguments, PackingTrainer, States, estimate_fit
from hf_pack.core.memory import MemoryLevel, MemoryPlan
from hf_pack.core.pack import RunOptions
from hf_pack.model.adapters import add_adapters
from hf_pack.model.loading import auto_class, load_pretrained, weight_options
from hf_pack.training.counting import allocator_peak, tensor_bytes
from hf_pack.training.fit import MetaModel

TOKENS = 512  # in a pass
NEGATIVES = 128  # pairs in a batch


def adapters() -> list[Run]:
    """The activations that the fused layers save under QLoRA and adapter dropout, on real weights."""
    return [_adapters(quantised, dropout) for quantised, dropout in product((False, True), (0.0, 0.05))]


def _adapters(quantised: bool, dropout: float) -> Run:
    """One example with one target, and logits there alone, so that the chunked head has no part in the gain."""
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4, "device_map": "cpu"} if quantised else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32", **options)
    torch.manual_seed(0)
    model = _with_random_b(workloads.with_lora(base, lora_dropout=dropout))
    ids = torch.randint(base.config.vocab_size, (1, TOKENS))
    example = {"input_ids": ids[0].tolist(), "labels": [-100] * (TOKENS - 1) + [int(ids[0, -1])]}
    batch = DataCollatorForPacking(model=model)([example])

    def stock() -> None:
        logits = model(input_ids=ids, logits_to_keep=2, use_cache=False).logits
        F.cross_entropy(logits[0, 0], ids[0, -1]).backward()

    passes = _Passes(model)
    for name, step in (("stock", stock), (OURS, partial(_step, model, batch))):
        step()  # verifies
        torch.manual_seed(1)  # both draw the same masks
        passes.measure(name, step)
    return {"quantised": quantised, "dropout": dropout} | passes.result()


def _with_random_b(model: PreTrainedModel) -> PreTrainedModel:
    """While LoRA's B is zero, A has no gradient, and the model agrees with its base."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    return model.train()


def _step(model: PreTrainedModel, batch: Record) -> None:
    model(**batch).loss.backward()


class _Passes:
    """The plain way of computing a gradient and then ours: their peaks without weights and gradients, and the error."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._peaks: dict[str, int] = {}
        self._gradients: list[torch.Tensor] = []

    def measure(self, name: str, step: Callable[[], object]) -> None:
        for weight in self._trained:
            weight.grad = torch.zeros_like(weight)
        self._peaks[name] = allocator_peak(step)
        self._gradients.append(torch.cat([weight.grad.flatten() for weight in self._trained]))

    def result(self) -> Run:
        plain, ours = self._gradients
        return self._peaks | {"gradient_error": float((ours - plain).norm() / plain.norm())}


def objectives(folder: Path) -> list[Run]:
    """Distillation and in-batch negatives, against the plain way of computing each."""
    return [_distillation(folder), _negatives(folder)]


def _distillation(folder: Path) -> Run:
    """One example that fills a row, so that the plain way has no padding. Every token is a target."""
    ids = [token for example in tokenise("dolly", folder / DOLLY.file) for token in example["input_ids"]][:MAX_LENGTH]
    student = load_model()
    teacher = load_model(lora=False).eval()
    row = torch.tensor([ids])

    def plain() -> None:
        with torch.no_grad():
            wanted = teacher(row, use_cache=False).logits[0, :-1].log_softmax(-1)
        got = student(row, use_cache=False).logits[0, :-1].log_softmax(-1)
        loss = F.kl_div(got, wanted, log_target=True, reduction="batchmean")
        del got, wanted  # backward frees them as it goes
        loss.backward()

    result = _against_plain(_with_random_b(student), plain, [{"input_ids": ids}], tokens=MAX_LENGTH, teacher=teacher)
    return {"loss": f"distillation, {MAX_LENGTH:,} tokens"} | result


def _negatives(folder: Path) -> Run:
    workload = workloads.WORKLOADS["intents"]
    texts = [{"input_ids": text["input_ids"]} for text in tokenise("intents", folder / workload.file)[: 2 * NEGATIVES]]
    queries, documents = texts[:NEGATIVES], texts[NEGATIVES:]
    encoder = transformers.AutoModel.from_pretrained(workload.model, dropout=0.0, attention_dropout=0.0).train()
    sides = [workloads.load_tokenizer(workload).pad(side, return_tensors="pt") for side in (queries, documents)]
    records = [
        {"query_input_ids": query["input_ids"], "document_input_ids": document["input_ids"]}
        for query, document in zip(queries, documents, strict=True)
    ]

    def plain() -> None:
        _contrast(*(encoder(**side).last_hidden_state[:, 0] for side in sides)).mean().backward()

    result = _against_plain(encoder, plain, records, tokens=TOKENS, objective=_Negatives())
    return {"loss": f"in-batch negatives, {NEGATIVES} pairs of {count_tokens(texts):,} tokens in all"} | result


class _Negatives(Objective):
    sequences = ("query", "document")
    couples_examples = True

    def loss(self, states: States) -> torch.Tensor:
        return _contrast(states["query"].pool("first"), states["document"].pool("first"))


def _contrast(queries: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
    scores = 20 * F.normalize(queries) @ F.normalize(documents).T
    return F.cross_entropy(scores, torch.arange(len(scores)), reduction="none")


def _against_plain(
    model: PreTrainedModel, plain: Callable[[], None], records: list[Record], *, tokens: int, **given: Any
) -> Run:
    """One training step on all the records, in passes of so many tokens."""
    passes = _Passes(model)

    class Measured(PackingTrainer):
        def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            passes.measure(OURS, partial(super().training_step, *args, **kwargs))
            return torch.zeros(())

    passes.measure("plain", plain)
    with quiet_folder() as folder:
        sizes: dict[str, Any] = {"per_device_train_batch_size": len(records), "max_tokens_per_forward": tokens}
        args = PackingArguments(folder, use_cpu=True, max_steps=1, save_strategy="no", packing_ratio=1, **sizes)
        Measured(model, args, train_dataset=records, **given).train()
    return passes.result()


def evaluation(folder: Path) -> list[Run]:
    """Memory and speed against the stock Trainer, on SmolLM2-135M and its vocabulary of 49,152."""
    cases = [(contender, wanted, 24) for wanted in ("compute_metrics", "loss") for contender in ("stock", OURS)]
    return _evaluations(folder, cases, harness.ROUNDS)


def evaluation_memory(folder: Path) -> list[Run]:
    """Of far more logits than memory holds."""
    return _evaluations(folder, [(OURS, "streaming", 100), (OURS, "streaming", 1000), (OURS, "predict", 96)], rounds=1)


def _evaluations(folder: Path, cases: list[tuple[str, str, int]], rounds: int) -> list[Run]:
    examples = tokenise("dolly", folder / DOLLY.file)
    works = {(name, wanted, count): partial(_evaluate, name, wanted, examples[:count]) for name, wanted, count in cases}
    runs = isolated_turns(works, rounds)
    return [{"contender": name, "wanted": wanted, "count": count} | run for (name, wanted, count), run in runs.items()]


def _evaluate(contender: str, wanted: str, examples: list[Record]) -> Run:
    model = load_model(lora=False)
    compute_metrics = _accuracy if wanted == "compute_metrics" else None
    with quiet_folder(harness.ROOT) as folder:  # a system's temporary folder may be held in RAM
        common: dict[str, Any] = {"use_cpu": True, "per_device_eval_batch_size": 4, "disable_tqdm": True}
        if contender == OURS:
            names = ["accuracy", "f1", "mcc"] if wanted == "streaming" else None
            args = PackingArguments(folder, **common, eval_host_memory="256MiB", eval_metrics=names)
            trainer = PackingTrainer(model, args, compute_metrics=compute_metrics)
        else:
            args = transformers.TrainingArguments(folder, **common, eval_accumulation_steps=1)
            collator = transformers.DataCollatorForSeq2Seq(workloads.load_tokenizer())
            trainer = transformers.Trainer(model, args, collator, compute_metrics=compute_metrics)
        before = anonymous_gib()
        with anonymous_peak() as peak:
            started = time.perf_counter()
            metrics = trainer.predict(examples).metrics if wanted == "predict" else trainer.evaluate(examples)
            seconds = time.perf_counter() - started
    return {
        "tokens": count_tokens(examples),
        "seconds": seconds,
        "peak_gib": peak[0],
        "added_gib": peak[0] - before,
        "logits_gib": count_tokens(examples) * model.config.vocab_size * 4 / GIB,
        "accuracy": metrics.get("eval_accuracy"),
    }


def _accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    labels = prediction.label_ids[:, 1:]
    return {"accuracy": float((prediction.predictions.argmax(-1)[:, :-1] == labels)[labels != -100].mean())}


def estimate() -> list[Run]:
    """The estimate for one example, against the allocator's peak."""
    rows = []
    for name, method in product((SMOLLM, "FacebookAI/xlm-roberta-base"), ("full", "lora")):
        config = transformers.AutoConfig.from_pretrained(name)
        lora = workloads.lora_config() if method == "lora" else None
        model = auto_class(config).from_pretrained(name, dtype="float32").train()
        model = add_adapters(model, lora, False) if lora else model
        rows += _estimates(name, method, model, MetaModel(config, lora, torch.float32, device="cpu", max_length=TOKENS))
    for (family, config), method in product(_small_shapes().items(), ("lora", "qlora")):
        with quiet_folder() as folder:
            auto_class(config).from_config(config).save_pretrained(folder)
            model = load_pretrained(str(folder), **weight_options(torch.device("cpu"), "float32", method == "qlora"))
        model = add_adapters(model.train(), workloads.lora_config(), False)
        counted = MetaModel(config, workloads.lora_config(), torch.float32, device="cpu", max_length=TOKENS)
        rows += _estimates(f"random/a small {family}", method, model, counted)
    return rows


def _small_shapes() -> dict[str, transformers.PreTrainedConfig]:
    """The well-known mixtures, of which the last is a hybrid too, with four narrow layers of 16 experts."""
    shapes = {}
    for name in ("Qwen3-30B-A3B", "gpt-oss-20b", "Qwen3.5-35B-A3B"):
        settings = workloads.SHAPES[name].to_dict()
        sizes = {"vocab_size": 2048, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
        sizes |= dict.fromkeys(("num_experts", "num_local_experts"), 16)
        sizes |= {"intermediate_size": 512, "moe_intermediate_size": 192, "shared_expert_intermediate_size": 192}
        sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        settings |= {key: size for key, size in sizes.items() if key in settings}
        settings |= {"layer_types": settings["layer_types"][:4]} if "layer_types" in settings else {}
        shapes[settings["model_type"]] = transformers.AutoConfig.for_model(**settings)
    return shapes


def _estimates(name: str, method: str, model: PreTrainedModel, counted: MetaModel) -> list[Run]:
    rows, in_4bit = [], method == "qlora"
    gc.collect()  # or the last model's mapped file may be released during a pass, and be taken off its peak
    batch = DataCollatorForPacking(model=model)([{"input_ids": [5] * TOKENS, "labels": [5] * TOKENS}])
    _step(model, batch)  # gradients exist from here on
    held = tensor_bytes([*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)])
    layers = counted.memory_plan.layers
    for level in (MemoryLevel(), MemoryLevel(layers // 2), MemoryLevel(layers), MemoryLevel(layers, tiled=True)):
        batch["pack"] = batch["pack"].replace(options=RunOptions(memory_plan=MemoryPlan.only(level)))
        sizes = {"measured": allocator_peak(_step, model, batch), "estimated": counted.peak(level, TOKENS, (), in_4bit)}
        sizes["estimated"] += counted.unpacked_bytes if in_4bit else 0
        rows.append({"model": name, "method": method, "level": level.describe(layers), "held": held} | sizes)
    return rows


def fits() -> dict[str, Run]:
    """What the estimate says of well-known models on a 24 GiB card."""
    names = [name for name in workloads.SHAPES if name not in ("Llama-3.2-1B", "Llama-3.3-70B", "SmolVLM-256M")]
    return {name: asdict(estimate_fit(workloads.SHAPES[name], "24GiB")) for name in names}
