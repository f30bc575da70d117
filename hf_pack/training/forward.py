"""What is put in the place of a model's `forward` has to pass for a method, and to copy and pickle with the model.

JOINED What a packed call returns. Its logits are computed only if somebody reads them.

JOINED The `forward` that a prepared model answers with. A call without a pack goes straight to the stock one.

The head and the loss run in here, beneath DDP, FSDP and autocast, which a call from outside would bypass.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree
from transformers import PreTrainedModel

from hf_pack.core.modes import autocast_dtype, lock_of
from hf_pack.core.pack import Pack, PackedIds, on_device, span_ends, with_labels
from hf_pack.core.traits import Traits
from hf_pack.data.parse import PER_TOKEN, refuse_unpackable
from hf_pack.model.head import Head
from hf_pack.model.inspection import DATA_PARALLEL, PROMPT_TUNING, backbones, read_traits, unwrap
from hf_pack.model.runner import ROW, RUNNER, Runner
from hf_pack.model.states import States
from hf_pack.objectives.objective import Terms, terms_of
from hf_pack.objectives.usual import usual_objective

_INSTALLED = "_hf_pack_forwards"
STANDS_FOR = "_hf_pack_stands_for"  # on a function that calls one: its class


class Installed:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.__name__ = runner, "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.runner.stock)

    @property
    def __func__(self) -> Callable[..., Any]:
        """This as a function of the model, as a method has one.

        accelerate wraps it for mixed precision and binds the result, which a copy of the model binds to itself. A
        forward without it is captured in a closure, so that the copy would go on calling the original.
        """
        installed = vars(self.runner.model).setdefault(_INSTALLED, [])
        if self not in installed:
            installed.append(self)
        position, signature = installed.index(self), self.__signature__

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[_INSTALLED][position](*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward).update(__signature__=signature.replace(parameters=[first, *signature.parameters.values()]))
        vars(forward)[STANDS_FOR] = type(self)
        return forward

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, without those that are None."""
        names = list(inspect.signature(type(self.runner.model).forward).parameters)[1:] if args else ()
        return {name: value for name, value in (*zip(names, args, strict=False), *kwargs.items()) if value is not None}


SAMPLED_WEIGHTS = 1021


def pack_logits(states: States) -> torch.Tensor:
    """[examples, classes], or [1, positions, classes] for the whole row."""
    logits, filler = states.logits(), states.pack.filler
    if states.head is not None and states.head.sharded and logits.requires_grad:
        logits = logits + states.head.nothing().to(logits)  # so that FSDP's backward takes one course on every rank
    if states.traits.pooled:
        return logits[:, 0] if states.traits.scalar else logits
    return (F.pad(logits, (0, 0, 0, filler)) if filler else logits)[None]


class Deferred:
    """A tensor that is computed on first use, in the modes and with the weights of the call that promised it."""

    def __init__(self, compute: Callable[[], torch.Tensor], hidden: torch.Tensor, head: Head | None) -> None:
        device = hidden.device
        kind, dtype = device.type if torch.amp.is_autocast_available(device.type) else "cpu", autocast_dtype(device)
        self._mixed, self._grad = dtype is not None, torch.is_grad_enabled()
        self._autocast = torch.autocast(kind, dtype, self._mixed)
        self._compute = compute
        self._value: torch.Tensor | None = None
        self._weights = [] if head is None or head.sharded else head.parameters()
        self._versions, self._learned = self._read_versions(), list[bool]()
        # Fused optimizers and edits through `.data` leave the version alone. On a GPU, comparing samples makes
        # the host wait, so it is done only once backward has run.
        self._samples = [(weight, _sample(weight).clone()) for weight in self._weights if weight.requires_grad]
        if self._samples and hidden.requires_grad:
            hidden.register_hook(partial(_note, self._learned))

    def get(self) -> torch.Tensor:
        if self._value is None:
            self._refuse_other_weights()
            with self._autocast, torch.set_grad_enabled(self._grad):
                value = self._compute()
                self._value = value.float() if self._mixed else value  # as accelerate would have returned it
        return self._value

    def __getattr__(self, name: str) -> Any:
        """For a script that walks the output's items. accelerate does too, and converts whatever has a `dtype`."""
        if name.startswith("_") or name == "dtype" or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def _read_versions(self) -> list[tuple[int, bool]]:
        return [(0 if weight.is_inference() else weight._version, weight.requires_grad) for weight in self._weights]

    def _refuse_other_weights(self) -> None:
        samples = [pair for pair in self._samples if self._learned or (pair[0].is_cpu and not is_fake(pair[0]))]
        stepped = any(not torch.equal(_sample(weight), sample) for weight, sample in samples)
        if stepped or self._read_versions() != self._versions:
            raise RuntimeError(
                "These logits were not computed with the loss, because nobody had asked for them, and the head's "
                "weights have changed since. Read output.logits before optimizer.step()."
            )


def _note(learned: list[bool], _: torch.Tensor) -> None:
    learned.append(True)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten()[:: weight.numel() // SAMPLED_WEIGHTS | 1]


class PackOutput(dict[str, Any]):
    """Reads like a transformers `ModelOutput`: by key, by attribute or by position.

    `items()` and `values()` leave deferred logits alone, because accelerate and DDP walk every output through them.
    """

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        value = super().__getitem__(list(self)[key] if isinstance(key, int) else key)
        return value.get() if isinstance(value, Deferred) else value

    def __getattr__(self, name: str) -> Any:
        if name in self or name in (
            "loss",
            "logits",
            "hidden_states",
            "attentions",
            "aux_loss",
            "cache",
            "past_key_values",
        ):
            return self.get(name)
        raise AttributeError(name)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def to_tuple(self) -> tuple[Any, ...]:
        return self[:]


_pytree.register_pytree_node(
    PackOutput,
    lambda output: (list(output.values()), list(output)),
    lambda values, names: PackOutput(zip(names, values, strict=True)),
)


class Request:
    """What `PackingTrainer` asks of one call, as `pack_request`. The output's "result" is what `read` returns."""

    def __init__(self, read: Callable[[States], Any] | None = None, unedited: bool = True) -> None:
        self.read = read  # in place of the usual loss
        self.unedited = unedited  # the labels are as collated, so the pack's copy on the host can stand for them


def prepare(model: nn.Module) -> Traits:
    """Makes `model` accept packs. Does nothing the second time."""
    traits, model = read_traits(model), unwrap(model)
    if not traits.takes_pack and not _is_installed(model):
        vars(model)[RUNNER] = runner = Runner(model)  # a new one: the present forward may call an old one
        model.forward = PackedForward(runner, traits)
    for backbone in backbones(model) if traits.takes_pack or isinstance(model, PreTrainedModel) else ():
        if backbone is not model and _refuse_stray_pack not in backbone._forward_pre_hooks.values():
            backbone.register_forward_pre_hook(_refuse_stray_pack, with_kwargs=True)
    vars(model)["_replicate_for_data_parallel"] = refuse_data_parallel
    return traits


class PackedForward(Installed):
    """Installed as `model.forward`. Copies and pickles with the model."""

    def __init__(self, runner: Runner, traits: Traits) -> None:
        super().__init__(runner)
        self._traits = traits

    @property
    def __signature__(self) -> inspect.Signature:
        """Also names the columns that the collator reads, or a stock Trainer would remove them as unused."""
        signature = inspect.signature(self.runner.stock)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        columns = [
            name for name in PER_TOKEN if name not in (*signature.parameters, "attention_mask", "token_type_ids")
        ]
        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in columns]
        return signature.replace(parameters=[*named, *added, *list(signature.parameters.values())[len(named) :]])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiled, ids = torch.compiler.is_compiling(), args[0] if args else kwargs.get("input_ids")
        if kwargs.get("pack") is not None or PackedIds in (type(ids), type(kwargs.get("attention_mask"))):
            return self._packed(compiled, args, kwargs)
        if compiled:
            return self.runner.stock(*args, **kwargs)
        with lock_of(self.runner.model):  # another thread may have rewired it
            return self.runner.stock(*args, **kwargs)

    @torch.compiler.disable  # `Wiring` compiles the layers' parts, which never see the boundaries
    def _packed(self, compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runner = self.runner
        options = self.named(args, kwargs)
        _refuse_unpackable_call(runner.model, options)
        tagged = (value.pack for value in options.values() if isinstance(value, PackedIds))
        pack: Pack = options.pop("pack") if "pack" in options else next(tagged)
        row = {name: options.pop(name) for name in ROW if name in options}
        labels, request = options.pop("labels", None), options.pop("pack_request", None)
        items, as_tuple = options.pop("num_items_in_batch", None), options.pop("return_dict", True) is False
        _refuse_another_mask(options.pop("attention_mask", None), sum(pack.lengths), pack.filler)
        _refuse_another_mask(options.pop("decoder_attention_mask", None), pack.tokens - sum(pack.lengths), 0)
        for name in ("sequence_id", "use_cache", "skip_logits", *pack.column_names):
            options.pop(name, None)
        if ends := [options.pop(name) for name in ("start_positions", "end_positions") if name in options]:
            labels = ends[0]
            if request is None and not np.array_equal(np.stack(list(map(_to_host, ends)), 1), span_ends(pack)):
                raise ValueError("A pack's start_positions and end_positions cannot be edited. Edit the examples.")
        elif labels is not None and not (request is not None and request.unedited):
            # Before any work is queued, so that waiting for the device costs next to nothing.
            pack = with_labels(pack, _to_host(labels), self._traits)

        states, output = runner.run(pack, row, options, compiled), PackOutput()
        result = None if request is None or request.read is None else request.read(states)
        if isinstance(result, Terms):
            output["loss"] = result.mean
        elif result is None and labels is not None:
            output["loss"] = _usual_loss(states, items)
        if "loss" in output and states.traits.pooled and not states.traits.choices:
            _record_problem_type(runner.model, pack)
        if states.traits.headless and states.rows is not None:
            output["last_hidden_state"] = Deferred(lambda: _as_row(states.values, pack), states.computed, None)
        elif states.traits.spans:
            output["start_logits"], output["end_logits"] = pack_logits(states).unbind(-1)
        elif not states.traits.headless:
            logits = Deferred(lambda: pack_logits(states), states.computed, states.head)
            output["logits"] = (
                logits if request is not None or ("loss" in output and torch.is_grad_enabled()) else logits.get()
            )
        if states.hidden_states is not None:
            output["hidden_states"] = tuple(_as_row(layer, pack) for layer in states.hidden_states)
        if result is not None:
            output["result"] = result
        return output.to_tuple() if as_tuple else output


def _usual_loss(states: States, items: Any) -> torch.Tensor:
    """The mean over the pack's targets, or their sum over `items` if a stock Trainer has counted those."""
    terms = terms_of(usual_objective(states.traits), states)
    if items is None:
        return terms.mean
    items = (
        items / np.asarray(states.pack.examples[0].label).size if states.traits.pooled else items
    )  # it counts each label
    return terms.total / on_device(torch.as_tensor(items), terms.total.device).clamp(min=1)


def _record_problem_type(model: nn.Module, pack: Pack) -> None:
    """The stock forward writes this to the config, and pipelines read it there to choose sigmoid or softmax."""
    config, label = vars(model).get("config"), pack.examples[0].label
    if config is not None and label is not None and getattr(config, "problem_type", "") is None:
        kinds = "single_label_classification", "regression", "multi_label_classification"
        config.problem_type = kinds[label.ndim + 1 if label.dtype.kind == "f" else 0]


def _as_row(values: torch.Tensor, pack: Pack) -> torch.Tensor:
    return F.pad(values, (0, 0, 0, pack.filler))[None]


def _to_host(labels: torch.Tensor) -> np.ndarray:
    return (labels.float() if labels.is_floating_point() else labels).detach().cpu().numpy()


def _is_installed(model: nn.Module) -> bool:
    forward = vars(model).get("forward")
    while forward is not None and not (
        isinstance(forward, PackedForward) or getattr(forward, STANDS_FOR, None) is PackedForward
    ):
        forward = getattr(forward, "__wrapped__", None)  # accelerate wraps it for mixed precision
    return forward is not None


def _refuse_another_mask(mask: Any, tokens: int, filler: int) -> None:
    """Scripts pass on the mask that they look up in the batch. Any other would have to be ignored."""
    if mask is None:
        return
    fits = isinstance(mask, torch.Tensor) and mask.shape == (1, tokens + filler)
    if not fits or not (is_fake(mask) or (mask[0, :tokens] == 1).all()):  # fake: memory is being counted
        raise ValueError(
            "An attention_mask that hides tokens, or is not [1, tokens], cannot be applied to a pack. Leave it out: "
            "remove such tokens from the examples, or call the model on a padded batch."
        )


def _refuse_unpackable_call(model: nn.Module, options: dict[str, Any]) -> None:
    if "input_ids" not in options or any(name in options for name in ("past_key_values", "cache")):
        raise ValueError(
            f"A pack cannot come with inputs_embeds or a cache. If this is prompt tuning, it {PROMPT_TUNING}"
        )
    if options.pop("output_attentions", False):
        raise ValueError("A pack has no attention matrix to return. Ask for output_attentions on a padded batch.")
    refuse_unpackable(name for name in options if name != "position_ids")
    unwrap(model)  # refuses adapters that were added after the collator was made


def _refuse_stray_pack(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if "pack" in kwargs or isinstance(args[0] if args else kwargs.get("input_ids"), PackedIds):
        raise RuntimeError(
            f"A pack reached {type(module).__name__} directly, where its examples would mix. Call the whole model or "
            "encode_pack. Where a library replaces model.forward, as TRL's trainers do, leave this collator out and "
            "call hf_pack.enable_packing(model). With use_liger_kernel, set "
            "liger_kernel_config={'fused_linear_cross_entropy': False}."
        )


def refuse_data_parallel() -> NoReturn:
    raise ValueError(DATA_PARALLEL)
