"""Out-of-memory errors on a CPU."""

import inspect
import traceback

import reference
import torch

from hf_pack.model.verification import verify
from hf_pack.training import measuring
from hf_pack.training.counting import LiveBytes


def is_running_verification():
    return any(frame.f_code is inspect.unwrap(verify).__code__ for frame, _ in traceback.walk_stack(None))


def fail_once(model, where, on_call):
    """Raises in the first layer's `on_call`-th forward or backward. In backward, later layers have their gradients."""
    layer, calls = next(module for name, module in model.named_modules() if name.endswith("layers.0.mlp")), []

    def count(*_):
        calls.append(None)
        if len(calls) == on_call:
            raise torch.OutOfMemoryError("CUDA out of memory (injected)")

    def watch(module, inputs, output):
        if is_running_verification():
            return
        if where == "backward" and output.requires_grad:
            output.register_hook(count)
        elif where == ("forward" if module.training else "evaluation"):
            count()

    layer.register_forward_hook(watch)
    return calls


def fail_above(model, tokens):
    def check(ids):
        if ids.numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory (injected)")

    reference.watch_ids(model, check)


class SmallCard(LiveBytes):
    """Runs out of memory once the tensors made inside it pass `capacity` bytes."""

    def __init__(self, model, capacity):
        super().__init__(model.parameters())
        self.capacity = capacity

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.live
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.live > max(before, self.capacity):
            raise torch.OutOfMemoryError("CUDA out of memory (simulated)")
        return result


def only_yes_or_no(monkeypatch):
    """A device that cannot say how much memory a pass took, and only runs out of it."""
    monkeypatch.setattr(measuring.MemoryMeter, "has_plenty", lambda *_: False)
    monkeypatch.setattr(measuring.MemoryMeter, "_share_used", lambda _, __, attempt: attempt() or 0.0)
