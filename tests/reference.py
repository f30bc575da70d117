"""The slow, obvious way: each example alone, unpadded, through the unmodified model."""

import sys
import tempfile
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import TrainingArguments

from hf_pack import PackingArguments, PackingTrainer
from hf_pack.core.memory import MemoryPlan

LEARNING_RATE = 0.1


def alone(model, example, head="causal", smoothing=0.0):
    """The example's logits, its summed loss, and its number of targets."""
    device = next(model.parameters()).device
    inputs = {
        name: torch.tensor([example[name]], device=device)
        for name in ("input_ids", "token_type_ids")
        if name in example
    }
    labels = torch.tensor([example.get("labels", example["input_ids"])], device=device)
    if head == "sequence":
        output = model(**inputs, labels=labels)
        return output.logits[0], output.loss, 1
    logits = model(**inputs, **({"labels": labels} if head == "seq2seq" else {})).logits[0]
    scores, targets = (logits[:-1], labels[0, 1:]) if head == "causal" else (logits, labels[0])
    loss = (
        F.cross_entropy(scores.float(), targets, reduction="sum", label_smoothing=smoothing)
        if len(targets)
        else 0 * logits.sum()
    )
    return logits, loss, int((targets != -100).sum())


def mean_loss(model, examples, head="causal", smoothing=0.0):
    _, losses, counts = zip(*(alone(model, example, head, smoothing) for example in examples), strict=True)
    return sum(losses) / max(sum(counts), 1)


def all_logits(model, examples, head="causal"):
    rows = [alone(model, example, head)[0] for example in examples]
    return torch.stack(rows) if head == "sequence" else torch.cat(rows)[None]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def descend(model, updates, head="causal", smoothing=0.0):
    """Plain SGD, one step per list of examples. Returns the losses."""
    losses = []
    for examples in updates:
        loss = mean_loss(model, examples, head, smoothing)
        grads = gradients(model, loss)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if name in grads:
                    parameter -= LEARNING_RATE * grads[name]
        losses.append(loss.item())
    return losses


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def whole_weights(model):
    """Of a model that may be sharded. Every rank must ask."""
    if not (partitioned := [one for one in model.parameters() if hasattr(one, "ds_id")]):
        return {name: getattr(one, "full_tensor", one.clone)() for name, one in weights(model).items()}
    with sys.modules["deepspeed"].zero.GatheredParameters(partitioned):
        return weights(model)


def assert_equal(got, wanted, tolerance=3e-5):
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=10 * tolerance)


def settings(**options):
    """Plain SGD, so that an error in the gradient's scale shows in the weights."""
    return {
        "output_dir": options.get("output_dir") or tempfile.mkdtemp(),
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    } | options


def stock_arguments(**options):
    return TrainingArguments(**settings(**options))


def trainer(model, train=None, *, given=None, kind=PackingTrainer, **options):
    """With full rows, unless `options` say otherwise: they are the harder case."""
    options = {"packing_ratio": "auto"} | options
    return kind(model=model, args=PackingArguments(**settings(**options)), train_dataset=train, **(given or {}))


def in_order(examples_per_batch, **options):
    """Options under which an update is simply the next examples."""
    return {
        "packing_ratio": 1,
        "per_device_train_batch_size": examples_per_batch,
        "train_sampling_strategy": "sequential",
    } | options


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def watch_ids(model, note):
    """Tells `note` the ids of each pass. A hook on the embeddings would get the stock Trainer's batches."""
    embeddings = model.get_input_embeddings()
    embeddings.forward = partial(_noting, note, embeddings.forward)


def _noting(note, forward, ids, *args, **kwargs):
    note(ids)
    return forward(ids, *args, **kwargs)


def on_level(batch, level):
    return batch.replace(options=batch["pack"].options._replace(memory_plan=MemoryPlan.only(level)))


def exhaustive(*cases):
    """Cases of a parametrised test that run only under `pytest -m exhaustive`."""
    return [pytest.param(*(one if isinstance(one, tuple) else [one]), marks=pytest.mark.exhaustive) for one in cases]
