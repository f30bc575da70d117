"""What `enable_packing` does to one of TRL's trainers, so that its own code asks for no more work than it needs.

The one line names the model alone, so the trainer is found among the model's callers. TRL is never imported here.
"""

import sys
from collections.abc import Callable, Iterator
from copy import copy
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
from hf_pack.model.decoding import stops_of
from hf_pack.model.parallel import Parallel
from hf_pack.model.runner import Runner
from hf_pack.training.forward import Installed

BackboneOf = Callable[[nn.Module], Backbone | None]  # None unless packing is on for the model

CPU_CHUNK = 128  # targets. TRL's 4,096 take 1.8 times as long, in tensors of 512 MiB.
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
    trainer = frame.f_locals["self"]
    return stops_of(trainer.generation_config, trainer.model.generation_config)


class OnTargets(Installed):
    """Around the forward that TRL gives a model. Without Triton, its head would score every padded position.

    That head is shown the targets as one row, and what it returns for each is put back in its place. On a CPU it gets
    them in chunks that stay in the cache, for which the backbone does not run again.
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
        if not len(places := is_target.nonzero()):
            return stock(*args, **kwargs)
        by_position = {name: kwargs[name] for name in _PER_TARGET if kwargs.get(name) is not None}
        by_position["shift_labels"] = kwargs["labels"]
        if kwargs.get("num_items_in_batch") is None:
            kwargs["num_items_in_batch"] = len(places)
        chunks = -(-len(places) // CPU_CHUNK) if places.is_cpu and Parallel.of(model).can_retry else 1
        outputs, computed = [], list[ModelOutput]()
        for chunk in places.tensor_split(chunks):
            targets = {name: _at(values[:, 1:], chunk) for name, values in by_position.items()}
            with lock_of(model), patched([override(model.base_model, _once, computed, chunk)]):  # type: ignore[arg-type]
                outputs.append(stock(*args, **kwargs | targets))
            kwargs["output_router_logits"] = False  # the router's loss is in the first
        output = outputs[0]
        for name in [name for name, values in output.items() if values.ndim]:
            values = torch.cat([part[name][0] for part in outputs])
            zeros = values.new_zeros(is_target.shape + values.shape[1:])
            output[name] = zeros.index_put(places.to(values.device).unbind(1), values)
        output["loss"] = sum(part["loss"] for part in outputs)
        return output


def _once(forward: Forward, computed: list[ModelOutput], places: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The backbone's output, with the states of these places alone."""
    if not computed:
        computed.append(forward(*args, **kwargs))
    output = copy(computed[0])
    output["last_hidden_state"] = _at(output["last_hidden_state"], places)
    return output


def _at(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """[B, T, ...] and [N, 2] -> [1, N, ...]"""
    return values[places.to(values.device).unbind(1)][None]


def _frames(packages: tuple[str, ...]) -> Iterator[FrameType]:
    """The callers that were written in these modules, from the innermost."""
    frame: FrameType | None = sys._getframe() if "trl" in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(packages):
            yield frame
        frame = frame.f_back
