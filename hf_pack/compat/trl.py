"""What `enable_packing` does to one of TRL's trainers, so that its own code asks for no more work than it needs.

The one line names the model alone, so the trainer is found among the model's callers. TRL is never imported here.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.utils import ModelOutput

from hf_pack.compat.calls import Backbone
from hf_pack.compat.rollouts import SAMPLERS, keep_groups_together
from hf_pack.core.example import IGNORE
from hf_pack.core.patches import Forward, lock_of, override, patched
from hf_pack.model.runner import Runner
from hf_pack.training.forward import Installed

BackboneOf = Callable[[nn.Module], Backbone | None]  # None unless packing is on for the model

_PER_TARGET = ("support_ids", "score_ids")


def adapt_calling_trainer(model: nn.Module, enable: Callable[[nn.Module], object], backbone_of: BackboneOf) -> None:
    """If one of TRL's trains `model` and is calling it now. What is in place already is left as it is."""
    callers = (frame.f_locals.get("self") for frame in _frames(("trl.", "transformers.trainer")))
    trainer = next((caller for caller in callers if isinstance(caller, Trainer)), None)
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return
    if not isinstance(trained := getattr(trainer, "model", None), nn.Module) or model not in trained.modules():
        return
    models = [model]
    if isinstance(reference := getattr(trainer, "ref_model", None), nn.Module):
        models += [part for part in reference.modules() if isinstance(part, PreTrainedModel)][:1]
    for one in models:
        if one is not model and backbone_of(one) is None and backbone_of(model) is not None:
            enable(one)
        if backbone_of(one) is not None and not isinstance(one.forward, OnTargets):
            one.forward = OnTargets(Runner(one), backbone_of)
    keep_groups_together(trainer, partial(backbone_of, model))


def sampling_stops() -> list[int]:
    """While TRL's own code samples: the tokens that end an answer. It reads nothing after those."""
    frame = next(_frames(SAMPLERS), None)
    if frame is None or frame.f_code.co_name != "_generate_single_turn":
        return []
    config = frame.f_locals["self"].generation_config
    stops = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id
    return list(stops or ()) if (config.num_beams or 1) == 1 else []


class OnTargets(Installed):
    """Around the forward that TRL gives a model. Without Triton, its head would score every padded position.

    That head is shown the targets as one row, and what it returns for each is put back in its place.
    """

    def __init__(self, runner: Runner, backbone_of: BackboneOf) -> None:
        super().__init__(runner)
        self._backbone_of = backbone_of

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, stock = self.runner.model, self.runner.stock
        scores = kwargs.get("fused_lm_head") and kwargs.get("labels") is not None and kwargs.get("shift_labels") is None
        if not scores or torch.compiler.is_compiling() or self._backbone_of(model) is None:
            return stock(*args, **kwargs)
        is_target = kwargs["labels"][:, 1:] != IGNORE
        where = is_target.nonzero(as_tuple=True)
        if not len(where[0]):
            return stock(*args, **kwargs)
        given = {name: kwargs[name] for name in _PER_TARGET if kwargs.get(name) is not None}
        given["shift_labels"] = kwargs["labels"]
        targets = {name: values[:, 1:][where][None] for name, values in given.items()}
        with lock_of(model), patched([override(model.base_model, _at, where)]):  # type: ignore[arg-type]
            output = stock(*args, **kwargs | targets)
        for name, values in list(output.items()):
            if values.ndim:
                places = tuple(index.to(values.device) for index in where)
                output[name] = values.new_zeros(is_target.shape + values.shape[2:]).index_put(places, values[0])
        return output


def _at(forward: Forward, where: tuple[torch.Tensor, ...], /, *args: Any, **kwargs: Any) -> ModelOutput:
    output = forward(*args, **kwargs)
    states = output["last_hidden_state"]
    output["last_hidden_state"] = states[tuple(index.to(states.device) for index in where)][None]
    return output


def _frames(packages: tuple[str, ...]) -> Iterator[FrameType]:
    """The callers that were written in these modules, from the innermost."""
    frame: FrameType | None = sys._getframe() if "trl" in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(packages):
            yield frame
        frame = frame.f_back
