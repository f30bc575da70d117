"""The `forward` that a prepared model answers with, and what it returns. A call without a pack goes to the stock one.

The head and the loss run in here, beneath DDP, FSDP and autocast, which a call from outside would bypass. The logits
are computed only if somebody reads them.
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

from hf_pack.core.modes import autocast_dtype, version_of
from hf_pack.core.pack import Pack, PackedIds, on_device, span_ends, with_labels
from hf_pack.core.patches import Forward, lock_of
from hf_pack.core.traits import Traits
from hf_pack.data.parse import PER_TOKEN, refuse_unpackable
from hf_pack.model.head import Head
from hf_pack.model.inputs import ROW
from hf_pack.model.inspection import DATA_PARALLEL, PROMPT_TUNING, backbones, read_traits, unwrap
from hf_pack.model.runner import RUNNER, Runner
from hf_pack.model.states import States
from hf_pack.objectives.objective import Terms, aux_loss, terms_of
from hf_pack.objectives.usual import usual_objective

_INSTALLED = "_hf_pack_forwards"
STANDS_FOR = "_hf_pack_stands_for"  # on a function that calls one: its class
RAW_COLUMNS = "_hf_pack_raw_columns"  # on a model whose collator reads raw records: the names that they may have
SAMPLED_WEIGHTS = 1021
_LABELS = ("labels", "start_positions", "end_positions")
_OPTIONAL_OUTPUTS = ("loss", "logits", "hidden_states", "attentions", "aux_loss", "cache", "past_key_values")


def prepare(model: nn.Module) -> Traits:
    """Makes `model` accept packs. Does nothing the second time."""
    traits = read_traits(model)
    model = unwrap(model)
    guarded = backbones(model)
    if not traits.takes_pack:
        guarded = [model.base_model] if isinstance(model, PreTrainedModel) else []
        if not _is_installed(model):
            vars(model)[RUNNER] = runner = Runner(model)  # a new one: the present forward may call an old one
            model.forward = PackedForward(runner, traits)
    for backbone in guarded:
        if backbone is not model and _refuse_stray_pack not in backbone._forward_pre_hooks.values():
            backbone.register_forward_pre_hook(_refuse_stray_pack, with_kwargs=True)
    vars(model)["_replicate_for_data_parallel"] = refuse_data_parallel
    return traits


class Request:
    """What `PackingTrainer` asks of one call, as `pack_request`. The output's "result" is what `read` returns."""

    def __init__(
        self, read: Callable[[States], object] | None = None, unedited: bool = True, with_loss: bool = False
    ) -> None:
        self.read = read  # in place of the usual loss
        self.unedited = unedited  # the labels are as collated, so the pack's copy on the host can stand for them
        self.with_loss = with_loss  # a hook will look for one in the output, whatever `read` returns
        self.logits: Deferred | None = None  # those that the call has returned


class Installed:
    """What is put in the place of a model's `forward`. It passes for a method, and copies and pickles with it."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.__name__ = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.runner.stock)

    @property
    def __func__(self) -> Forward:
        """This as a function of the model, as a method has one.

        accelerate wraps it for mixed precision and binds the result, which a copy of the model binds to itself. A
        forward without it is captured in a closure, so that the copy would go on calling the original.
        """
        installed = vars(self.runner.model).setdefault(_INSTALLED, [])
        if self not in installed:
            installed.append(self)
        position = installed.index(self)
        signature = self.__signature__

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


class PackedForward(Installed):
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
        columns += [name for name in vars(self.runner.model).get(RAW_COLUMNS, ()) if name not in signature.parameters]
        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in columns]
        return signature.replace(parameters=[*named, *added, *list(signature.parameters.values())[len(named) :]])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiled = torch.compiler.is_compiling()
        ids = args[0] if args else kwargs.get("input_ids")
        if kwargs.get("pack") is not None or PackedIds in (type(ids), type(kwargs.get("attention_mask"))):
            return self._packed(compiled, args, kwargs)
        if compiled:
            return self.runner.stock(*args, **kwargs)
        with lock_of(self.runner.model):  # another thread may have rewired it
            return self.runner.stock(*args, **kwargs)

    @torch.compiler.disable  # `Wiring` compiles the layers' parts, which never see the boundaries
    def _packed(self, compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = self.named(args, kwargs)
        _refuse_unpackable_call(self.runner.model, options)
        tagged = (value.pack for value in options.values() if isinstance(value, PackedIds))
        pack: Pack = options.pop("pack") if "pack" in options else next(tagged)
        row = {name: options.pop(name) for name in ROW if name in options}
        labels = {name: options.pop(name) for name in _LABELS if name in options}
        request: Request | None = options.pop("pack_request", None)
        items = options.pop("num_items_in_batch", None)
        as_tuple = options.pop("return_dict", True) is False
        _refuse_another_mask(options.pop("attention_mask", None), sum(pack.lengths), pack.filler)
        _refuse_another_mask(options.pop("decoder_attention_mask", None), pack.tokens - sum(pack.lengths), 0)
        for name in ("sequence_id", "use_cache", "skip_logits", *pack.column_names):
            options.pop(name, None)
        pack = self._relabelled(pack, labels, request)

        states = self.runner.run(pack, row, options, compiled)
        result = None if request is None or request.read is None else request.read(states)
        output = PackOutput()
        if isinstance(result, Terms) or (labels and (result is None or (request is not None and request.with_loss))):
            output["loss"] = result.mean if isinstance(result, Terms) else _usual_loss(states, items)
            _record_problem_type(self.runner.model, states)
        if states.rows is not None:
            logits: Any = Deferred(partial(pack_logits, states), states.computed, states.head)
            may_go_unread = request is not None or ("loss" in output and torch.is_grad_enabled())
            if request is not None:
                request.logits = logits
            output.update(states.traits.head_kind.outputs(logits if may_go_unread else logits.get()))
        if states.hidden_states is not None:
            output["hidden_states"] = tuple(_as_row(layer, pack) for layer in states.hidden_states)
        if states.routing is not None and not states.traits.pooled:
            output["aux_loss"] = aux_loss(states)
        if request is not None and request.read is not None:
            output["result"] = result
        return output.to_tuple() if as_tuple else output

    def _relabelled(self, pack: Pack, labels: dict[str, torch.Tensor], request: Request | None) -> Pack:
        """With the labels of this call. No work is queued yet, so waiting for the device costs next to nothing."""
        if ends := [tensor for name, tensor in labels.items() if name != "labels"]:
            if request is None and not np.array_equal(np.stack(list(map(_to_host, ends)), 1), span_ends(pack)):
                raise ValueError("A pack's start_positions and end_positions cannot be edited. Edit the examples.")
        elif labels and not (request is not None and request.unedited):
            return with_labels(pack, _to_host(labels["labels"]), self._traits)
        return pack


class PackOutput(dict[str, Any]):
    """Reads like a transformers `ModelOutput`: by key, by attribute or by position.

    `items()` and `values()` leave deferred logits alone, because accelerate and DDP walk every output through them.
    """

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        value = super().__getitem__(list(self)[key] if isinstance(key, int) else key)
        return value.get() if isinstance(value, Deferred) else value

    def __getattr__(self, name: str) -> Any:
        if name in self or name in _OPTIONAL_OUTPUTS:
            return self.get(name)
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def to_tuple(self) -> tuple[Any, ...]:
        return self[:]


_pytree.register_pytree_node(
    PackOutput,
    lambda output: (list(output.values()), list(output)),
    lambda values, names: PackOutput(zip(names, values, strict=True)),
)


class Deferred:
    """A tensor that is computed on first use, in the modes and with the weights of the call that promised it."""

    def __init__(self, compute: Callable[[], torch.Tensor], hidden: torch.Tensor, head: Head | None) -> None:
        device = hidden.device
        kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        dtype = autocast_dtype(device)
        self._mixed = dtype is not None
        self._grad = torch.is_grad_enabled()
        self._autocast = torch.autocast(kind, dtype, self._mixed)
        self._compute = compute
        self._value: torch.Tensor | None = None
        self._weights = [] if head is None else head.parameters()
        self._versions = self._read_versions()
        self._learned: list[bool] = []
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
            self._as_computed = version_of(self._value)
        return self._value

    def is_unchanged_in(self, output: PackOutput) -> bool:
        """After hooks have had the output."""
        if self._value is None or "logits" not in output:
            return True
        return version_of(self._value) == self._as_computed and torch.equal(
            output["logits"].to(self._value), self._value
        )

    def __getattr__(self, name: str) -> Any:
        """For a script that walks the output's items. accelerate does too, and converts whatever has a `dtype`."""
        if name.startswith("_") or name == "dtype" or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def _read_versions(self) -> list[tuple[int, bool]]:
        return [(version_of(weight), weight.requires_grad) for weight in self._weights]

    def _refuse_other_weights(self) -> None:
        samples = [pair for pair in self._samples if self._learned or (pair[0].is_cpu and not is_fake(pair[0]))]
        stepped = any(not torch.equal(_sample(weight), sample) for weight, sample in samples)
        if stepped or self._read_versions() != self._versions:
            raise RuntimeError(
                "These logits were not computed with the loss, because nobody had asked for them, and the head's "
                "weights have changed since. Read output.logits before optimizer.step()."
            )


def pack_logits(states: States) -> torch.Tensor:
    """[examples, classes], or [1, positions, classes] for the whole row. Without a head, the hidden states."""
    logits = states.outputs()
    if states.head is not None and logits.requires_grad:
        logits = states.head.in_step(logits)
    if states.traits.pooled:
        return logits[:, 0] if states.traits.scalar else logits
    return _as_row(logits, states.pack)


def _note(learned: list[bool], _: torch.Tensor) -> None:
    learned.append(True)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten()[:: weight.numel() // SAMPLED_WEIGHTS | 1]


def _usual_loss(states: States, items: torch.Tensor | int | None) -> torch.Tensor:
    """The mean over the pack's targets, or their sum over `items` if a stock Trainer has counted those."""
    terms = terms_of(usual_objective(states.traits), states)
    if items is None:
        return terms.mean
    count = on_device(torch.as_tensor(items), terms.total.device)
    if states.traits.pooled:  # it has counted each label
        count = count / np.asarray(states.pack.examples[0].label).size
    return terms.total / count.clamp(min=1)


def _record_problem_type(model: nn.Module, states: States) -> None:
    """The stock forward writes this to the config, and pipelines read it there to choose sigmoid or softmax."""
    config = vars(model).get("config")
    label = states.pack.examples[0].label
    if config is not None and label is not None and getattr(config, "problem_type", "") is None:
        config.problem_type = states.traits.head_kind.problem_type(label)


def _as_row(values: torch.Tensor, pack: Pack) -> torch.Tensor:
    return (F.pad(values, (0, 0, 0, pack.filler)) if pack.filler else values)[None]


def _to_host(labels: torch.Tensor) -> np.ndarray:
    return (labels.float() if labels.is_floating_point() else labels).detach().cpu().numpy()


def _is_installed(model: nn.Module) -> bool:
    forward = vars(model).get("forward")
    while forward is not None and not (
        isinstance(forward, PackedForward) or getattr(forward, STANDS_FOR, None) is PackedForward
    ):
        forward = getattr(forward, "__wrapped__", None)  # accelerate wraps it for mixed precision
    return forward is not None


def _refuse_another_mask(mask: torch.Tensor | None, tokens: int, filler: int) -> None:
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
