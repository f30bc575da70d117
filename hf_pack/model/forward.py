"""The `forward` that a prepared model answers with. A call without a pack goes straight to the stock one.

The head and the loss run in here, beneath DDP, FSDP and autocast, which a call from outside would bypass.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake

from hf_pack.core.example import Task, Traits
from hf_pack.core.modes import autocast_dtype
from hf_pack.core.pack import Pack, PackedIds, on_device
from hf_pack.core.row import pack_labels, row_tensors
from hf_pack.data.parse import PER_TOKEN, refuse_unpackable
from hf_pack.model.call import Call, Encoded, Layout, Strategy
from hf_pack.model.inspection import PROMPT_TUNING, read_traits, unwrap
from hf_pack.model.inventory import forget_inventory, is_sharded
from hf_pack.model.losses import pack_loss
from hf_pack.model.outputs import Deferred, PackOutput, pack_logits
from hf_pack.model.verification.verify import Verification, run, verify

_ROW = ("input_ids", "position_ids", "token_type_ids")
_INSTALLED = "_hf_pack_forwards"
ANSWERS = "_hf_pack_answers"  # marks a function that calls a runtime


class Request:
    """What `PackingTrainer` asks of one call, passed as `pack_request`."""

    def __init__(
        self, smoothing: float = 0.0, reader: Callable[[Call, Encoded], None] | None = None, unedited: bool = True
    ) -> None:
        self.unedited = unedited  # the labels are as collated, so the pack's copy on the host can stand for them
        self.smoothing = smoothing
        self.reader = reader  # takes the results in place of a loss


class Runtime:
    """Installed as `model.forward`. Copies and pickles with the model."""

    def __init__(self, model: Any) -> None:
        self.model, self.stock = model, model.forward
        self.compiler: tuple[str, str | None] | None = None
        self.rehearses = False  # passes are only being sized, which is not worth a compilation
        self.announces = True  # warn about a fallback; off when a trainer's summary says it
        self.last: Verification | None = None
        self._verified: dict[Any, tuple[Traits, Verification]] = {}
        self._assumed: tuple[Traits, Verification] | None = None
        self.__name__ = "forward"

    @property
    def __signature__(self) -> inspect.Signature:
        """Also names the columns that the collator reads, or a stock Trainer would remove them as unused."""
        signature = inspect.signature(self.stock)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        columns = [name for name in PER_TOKEN if name not in signature.parameters and name != "attention_mask"]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in columns
            if name != "token_type_ids"
        ]
        return signature.replace(parameters=[*named, *added, *list(signature.parameters.values())[len(named) :]])

    @property
    def __func__(self) -> Callable[..., Any]:
        """This as a function of the model, as a method has one.

        accelerate wraps it for mixed precision and binds the result, which a copy of the model binds to itself. A
        forward without it is captured in a closure, so that the copy would go on calling the original.
        """
        installed = vars(self.model).setdefault(_INSTALLED, [])
        if self not in installed:
            installed.append(self)
        position, signature = installed.index(self), self.__signature__

        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[_INSTALLED][position](*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward).update(__signature__=signature.replace(parameters=[first, *signature.parameters.values()]))
        vars(forward)[ANSWERS] = True
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids")
        if kwargs.get("pack") is None and not isinstance(ids, PackedIds):
            return self.stock(*args, **kwargs)
        return self._packed(torch.compiler.is_compiling(), args, kwargs)

    def forget(self) -> None:
        self._verified.clear()
        forget_inventory(self.model)

    def assume(self, strategy: Strategy) -> None:
        """For a model without weights, which cannot be verified but whose memory can be counted."""
        self._assumed = read_traits(self.model), Verification(True, True, "assumed", 0.0, 0.0, None, strategy)

    def verified(self, device: torch.device) -> tuple[Traits, Verification]:
        """Verifies once for each device and precision that the model is used in."""
        if self._assumed is not None:
            return self._assumed
        parameter = next(self.model.parameters())
        key = (device, parameter.dtype, parameter.shape, autocast_dtype(device))
        if key not in self._verified:
            traits = read_traits(self.model)
            self._verified[key] = traits, verify(self.model, self.stock, traits, device)
            torch.clear_autocast_cache()  # weights cast under no_grad must not be reused by a pass that learns
            if self.announces and self._verified[key][1].exact and not self._verified[key][1].packed:
                warnings.warn(f"hf_pack: {type(self.model).__name__} runs as {self._verified[key][1]}.", stacklevel=2)
        self.last = self._verified[key][1]
        return self._verified[key]

    def encode(
        self, pack: Pack, row: dict[str, Any], options: dict[str, Any], compiled: bool = False
    ) -> tuple[Call, Encoded]:
        device = row["input_ids"].device
        traits, verification = self.verified(device)
        name = type(self.model).__name__
        if not verification.finite:
            raise ValueError(f"{name} cannot be run: {verification.reason}.")
        if not verification.exact:
            raise RuntimeError(f"{name} gives different outputs for the same example, even alone: {verification}.")
        if verification.strategy.layout is Layout.SINGLE and is_sharded(self.model):
            raise ValueError(f"{name} has to run one example at a time, which FSDP cannot keep in step. Use DDP.")
        if row.get("position_ids") is None:  # the caller picked keys out of the batch
            row["position_ids"] = on_device(row_tensors(pack, traits)["position_ids"], device)
        if row["input_ids"].shape != (1, sum(pack.lengths) + pack.filler):
            raise ValueError(
                f"input_ids of shape {tuple(row['input_ids'].shape)} are not the row of {pack}. Pass the "
                "batch as collated."
            )
        if traits.task is Task.SEQ2SEQ and row.get("labels") is None and pack.examples[0].labels is not None:
            # A caller that computes its own loss withholds the labels, but the decoder's inputs are made of them.
            row = row | {"labels": on_device(row_tensors(pack, traits)["labels"], device)}
        tensors = {name: row[name][0] for name in _ROW if row.get(name) is not None}
        compiler, strategy = self.compiler or (("inductor", None) if compiled else None), verification.strategy
        if compiler is not None:  # it fuses by itself, and may keep more for backward than our kernels would
            strategy = replace(strategy, shortcuts=False)
        compiler = None if pack.weightless or self.rehearses else compiler
        call = Call(self.model, self.stock, traits, pack, tensors, row.get("labels"), options, compiler)
        return call, run(call, strategy)

    @torch.compiler.disable  # `Wiring` compiles the layers' parts, which never see the boundaries
    def _packed(self, compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(inspect.signature(self.stock).parameters, args, strict=False)) | kwargs if args else kwargs
        options = {name: value for name, value in given.items() if value is not None}
        _refuse_unpackable_call(self.model, options)
        pack = options.pop("pack") if "pack" in options else options["input_ids"].pack
        row = {name: options.pop(name, None) for name in (*_ROW, "labels")}
        request, items = options.pop("pack_request", None), options.pop("num_items_in_batch", None)
        as_tuple = options.pop("return_dict", True) is False
        _refuse_another_mask(options.pop("attention_mask", None), pack)
        for name in ("sequence_id", "use_cache", "skip_logits"):
            options.pop(name, None)

        # Before any work is queued, so that waiting for the device costs next to nothing.
        edited = row["labels"] is not None and not (request is not None and request.unedited)
        host_labels = _to_host(row["labels"]) if edited else pack_labels(pack)
        call, encoded = self.encode(pack, row, options, compiled)
        if request is not None and request.reader is not None:
            request.reader(call, encoded)
            return PackOutput()
        output = PackOutput()
        if row["labels"] is not None and host_labels is not None:
            output["loss"] = pack_loss(call, encoded, host_labels, request.smoothing if request else 0.0, items)
        deferred = "loss" in output and (request is not None or torch.is_grad_enabled())
        logits = partial(pack_logits, call, encoded)
        output["logits"] = Deferred(logits, call.device) if deferred else logits()
        if encoded.layers is not None:
            output["hidden_states"] = tuple(F.pad(layer, (0, 0, 0, pack.filler))[None] for layer in encoded.layers)
        return output.to_tuple() if as_tuple else output


def _to_host(labels: torch.Tensor) -> np.ndarray:
    return (labels.float() if labels.is_floating_point() else labels).detach().cpu().numpy()


def _refuse_another_mask(mask: Any, pack: Pack) -> None:
    """Scripts pass on the mask that they look up in the batch. Any other would have to be ignored."""
    if mask is None:
        return
    tokens = sum(pack.lengths)
    fits = isinstance(mask, torch.Tensor) and mask.shape == (1, tokens + pack.filler)
    if not fits or not (is_fake(mask) or (mask[0, :tokens] == 1).all()):  # fake: memory is being counted
        raise ValueError(
            "An attention_mask that hides tokens, or is not [1, tokens], cannot be applied to a pack. Leave it out: "
            "remove such tokens from the examples, or call the model on a padded batch."
        )


def _refuse_unpackable_call(model: Any, options: dict[str, Any]) -> None:
    if "input_ids" not in options or any(name in options for name in ("past_key_values", "cache")):
        raise ValueError(f"A pack arrived with inputs_embeds or a cache, as under prompt tuning, which {PROMPT_TUNING}")
    if options.pop("output_attentions", False):
        raise ValueError("A pack has no attention matrix to return. Ask for output_attentions on a padded batch.")
    refuse_unpackable(name for name in options if name != "position_ids")
    unwrap(model)  # refuses adapters that were added after the collator was made
