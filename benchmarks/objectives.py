"""The memory of distillation and of in-batch negatives, against the plain way of computing each."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from benchmarks.workloads import MAX_LENGTH, WORKLOADS, count_tokens, load_model, load_tokenizer, tokenise
from hf_pack import Objective, PackingArguments, PackingTrainer, States
from hf_pack.training.counting import allocator_peak

PAIRS, PAIR_PASS = 128, 512


def measure(folder: Path) -> list[dict[str, Any]]:
    return [_distillation(folder), _negatives(folder)]


def _distillation(folder: Path) -> dict[str, Any]:
    """One example that fills a row, so that the plain way has no padding. Every token is a target."""
    workload = WORKLOADS["dolly"]
    ids = [token for example in tokenise("dolly", str(folder / workload.file))[:64] for token in example["input_ids"]]
    student, teacher = load_model(workload).train(), load_model(workload, lora=False).eval()
    for name, parameter in student.named_parameters():
        if "lora_B" in name:  # or the student would agree with the teacher already
            parameter.data.normal_(std=0.01)
    row = torch.tensor([ids[:MAX_LENGTH]])

    def plain() -> torch.Tensor:
        with torch.no_grad():
            wanted = teacher(row, use_cache=False).logits[0, :-1].log_softmax(-1)
        got = student(row, use_cache=False).logits[0, :-1].log_softmax(-1)
        return F.kl_div(got, wanted, log_target=True, reduction="batchmean")

    result = _compare(student, plain, [{"input_ids": row[0].tolist()}], MAX_LENGTH, teacher=teacher)
    return {"loss": f"distillation, {MAX_LENGTH:,} tokens"} | result


class _Negatives(Objective):
    sequences, couples_examples = ("query", "document"), True

    def loss(self, states: States) -> torch.Tensor:
        return _contrast(states["query"].pool("first"), states["document"].pool("first"))


def _contrast(queries: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
    scores = 20 * F.normalize(queries) @ F.normalize(documents).T
    return F.cross_entropy(scores, torch.arange(len(scores)), reduction="none")


def _negatives(folder: Path) -> dict[str, Any]:
    workload = WORKLOADS["intents"]
    texts = [{"input_ids": text["input_ids"]} for text in tokenise("intents", str(folder / workload.file))[: 2 * PAIRS]]
    encoder = transformers.AutoModel.from_pretrained(workload.model, dropout=0.0, attention_dropout=0.0).train()
    sides = [load_tokenizer(workload).pad(side, return_tensors="pt") for side in (texts[:PAIRS], texts[PAIRS:])]
    records = [
        {"query_input_ids": query["input_ids"], "document_input_ids": document["input_ids"]}
        for query, document in zip(texts[:PAIRS], texts[PAIRS:], strict=True)
    ]

    def plain() -> torch.Tensor:
        return _contrast(*(encoder(**side).last_hidden_state[:, 0] for side in sides)).mean()

    result = _compare(encoder, plain, records, PAIR_PASS, objective=_Negatives())
    return {"loss": f"in-batch negatives, {PAIRS} pairs of {count_tokens(texts):,} tokens in all"} | result


def _compare(model: Any, plain: Any, records: list[Any], tokens: int, **given: Any) -> dict[str, Any]:
    """Of one forward and backward pass each, without weights and gradients."""
    peaks, gradients = {}, []

    def record(name: str, step: Any) -> Any:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        peaks[name] = allocator_peak(step)
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))

    class Measured(PackingTrainer):
        def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            step = super().training_step
            record("hf_pack", lambda: step(*args, **kwargs))
            return torch.zeros(())

    record("plain", lambda: plain().backward())
    with tempfile.TemporaryDirectory() as scratch:
        sizes: dict[str, Any] = {
            "packing_ratio": 1,
            "per_device_train_batch_size": len(records),
            "max_tokens_per_forward": tokens,
        }
        sizes |= {"output_dir": scratch, "use_cpu": True, "max_steps": 1, "save_strategy": "no"}
        args = PackingArguments(**sizes)
        Measured(model, args, train_dataset=records, **given).train()
    return peaks | {"gradient_error": float((gradients[1] - gradients[0]).norm() / gradients[0].norm())}
