"""`enable_packing`, and the forwards that it gives a model and its backbones.

A backbone's forward removes the padding, runs the rows as a pack, and pads its outputs again. A padded position gets a
copy of the nearest real one's state, so whatever is computed from it stays finite. A loss that depends on such a copy
would differ from the stock one. So a model's forward keeps padding out of the loss, and its gradient is watched.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from hf_pack.compat.calls import HOOKED, Backbone, Packed, pack_call, wants_a_dict
from hf_pack.compat.heads import ChunkedLoss, span_output, without_first_labels
from hf_pack.compat.trl import adapt_calling_trainer, sampling_stops
from hf_pack.core.example import IGNORE
from hf_pack.core.hooks import is_hooked, is_library_code
from hf_pack.core.modes import is_running, running
from hf_pack.core.pack import on_device
from hf_pack.core.patches import lock_of, patched
from hf_pack.core.progress import say
from hf_pack.core.rows import CACHES, Arguments, Rows, has_values
from hf_pack.core.traits import Traits
from hf_pack.model import families
from hf_pack.model.decoding import Decoder
from hf_pack.model.inspection import (
    evaluating,
    inventory_of,
    parameters_of,
    read_traits,
    takes_labels,
    text_config,
    unwrap,
)
from hf_pack.model.parallel import Parallel
from hf_pack.model.recompute import saving_patches, savings_with_shared_keys
from hf_pack.model.runner import Runner
from hf_pack.model.verification.baseline import off_zero, without_randomness
from hf_pack.training.forward import Installed, refuse_data_parallel

Model = TypeVar("Model", bound=nn.Module)
Positional = tuple[object, ...]

_OURS, _REPLICATE = "_hf_pack_padded", "_replicate_for_data_parallel"
_SAID = "_hf_pack_said"
_READS_PADDING = (
    "The loss depends on hidden states at padded positions, which enable_packing does not compute. Leave padding "
    "out of it: set those labels to -100, and with left padding each row's first label too. Or call "
    "disable_packing(model)."
)


def enable_packing(model: Model) -> Model:
    """Makes `model` skip the padding of ordinary batches, and compute their common prefixes once. Returns it.

    Its inputs and outputs keep their padded shape. At real positions the results are those of each example run alone.
    It may be any module that holds a transformers model, with adapters or before they are added.
    """
    base = unwrap(model)
    disable_packing(base)
    if not (backbones := _wrap_inside(base, base)):
        name = type(base).__name__
        raise ValueError(f"{name} holds no transformers model that reads input_ids, so nothing can be packed.")
    if _OURS not in vars(base):
        _install(base, PaddedModel(Runner(base), backbones, None))
    vars(base).setdefault("train", _Train(base))
    if "couples_examples" in vars(model):  # a wrapper, such as PEFT's, cannot be seen from inside
        base.couples_examples = model.couples_examples
    return model


def disable_packing(model: Model) -> Model:
    """Undoes `enable_packing`, and returns the model."""
    for module in model.modules():
        vars(module).pop(_SAID, None)
        if isinstance(vars(module).get("train"), _Train):
            del module.train
        if _OURS in vars(module):
            ours = vars(module).pop(_OURS)
            ours.enabled, stock = False, ours.runner.stock  # all that can be done if somebody has wrapped it since
            if vars(module).get("forward") is ours:
                module.forward = stock
                if getattr(stock, "__func__", None) is type(module).forward:
                    del module.forward
                    vars(module).pop(_REPLICATE, None)
    return model


@dataclass
class _Train:
    """A model's `train`, which a trainer calls before its first batch, and for `eval`."""

    model: nn.Module

    def __call__(self, mode: bool = True) -> nn.Module:
        _adapt_to_trl(self.model)
        return type(self.model).train(self.model, mode)


def _adapt_to_trl(model: nn.Module) -> None:
    adapt_calling_trainer(model, enable_packing, _backbone_of)


def _backbone_of(model: nn.Module) -> Backbone | None:
    """None unless packing is on."""
    ours = vars(getattr(model, "base_model", model)).get(_OURS)
    return ours.backbone if isinstance(ours, PaddedBackbone) and ours.enabled else None


class _Caller(NamedTuple):
    """What a model's forward tells its backbones. The code between the two is not ours, and hands nothing on."""

    compiled: bool = False
    pools: bool = False  # nothing that it returns depends on a padded position
    learns: bool = False  # it has trained weights, and keeps the last hidden states to itself
    disturbed: list[Rows] | None = None  # in a trial: padded positions get other values, and their batches are noted


_CALLER = ContextVar("caller", default=_Caller())  # noqa: B039  it is immutable


class _PaddedForward(Installed):
    enabled = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            output = self._outside_the_graph(args, kwargs) if self.enabled else None
            return self.runner.stock(*args, **kwargs) if output is None else output
        if not self.enabled or is_running() or torch.jit.is_tracing():
            return self.runner.stock(*args, **kwargs)
        kwargs = {name: value.get() if isinstance(value, LazyCache) else value for name, value in kwargs.items()}
        with lock_of(self.runner.model):
            output = self._run(args, kwargs, _CALLER.get())
            return self.runner.stock(*args, **kwargs) if output is None else output

    @torch.compiler.disable
    def _outside_the_graph(self, args: Positional, kwargs: Arguments) -> object:
        with lock_of(self.runner.model):
            return self._run(args, kwargs, _Caller(compiled=True))

    def _run(self, args: Positional, kwargs: Arguments, caller: _Caller) -> object:
        """None leaves the call to the stock forward, which a compiler can then take as it stands."""
        raise NotImplementedError


class PaddedBackbone(_PaddedForward):
    def __init__(self, runner: Runner, owner: nn.Module) -> None:
        super().__init__(runner)
        self.backbone = Backbone(runner, owner)
        self.decoder = Decoder(runner, runner.stock)
        self.padded_calls = 0
        self._warned: set[str] = set()
        self._padding_read: torch.Tensor | None = None

    def fall_back(self, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            name = type(self.backbone.owner).__name__
            warnings.warn(f"hf_pack: {name} runs as without enable_packing: {why}.", stacklevel=2)

    def _run(self, args: Positional, kwargs: Arguments, caller: _Caller) -> object:
        model, given = self.runner.model, self.named(args, kwargs)
        if (flag := self._padding_read) is not None and flag.numel():
            self._padding_read = flag[:0]
            if flag.item():
                raise RuntimeError(_READS_PADDING)
        if any(name in given for name in CACHES):
            if caller.compiled:
                return None
            return self.decoder.step(given, sampling_stops, lambda: self._may_share_prompts(given["input_ids"].device))
        _adapt_to_trl(self.backbone.owner)
        needs_gradient = _is_frozen(model) and not caller.pools
        packed = pack_call(given, self.backbone, can_watch=caller.learns or not needs_gradient)
        if isinstance(packed, str):
            self.fall_back(packed)
        if packed is None and torch.is_grad_enabled() and model.training:
            self._announce(None)
        if not isinstance(packed, Packed):
            return self._with_shared_keys(given)
        with patched(self.backbone.watching_hooks()):
            states = self.runner.run(packed.pack, {}, packed.options, caller.compiled)
        if self.backbone.edited:
            return self._run(args, kwargs, caller)
        self._announce(packed)

        repad = partial(self._repadded, packed.rows, on_device(packed.rows.nearest, states.device), caller)
        last = states.values.clone().requires_grad_() if needs_gradient and packed.rows.padded else states.values
        values: Arguments = {"last_hidden_state": repad(last)}
        if "pooler_output" in self.backbone.fields:
            values["pooler_output"] = families.pooled(model, states.pool("first")[:, None])
        if states.hidden_states is not None:
            values["hidden_states"] = tuple(map(repad, states.hidden_states))
        if states.router_logits is not None:
            values["router_logits"] = tuple(repad(layer).flatten(0, 1) for layer in states.router_logits)
        if given.get("use_cache", getattr(text_config(model), "use_cache", False)):
            stock_call = partial(self.runner.stock, **given)
            values |= {name: LazyCache(name, stock_call) for name in CACHES if name in self.backbone.fields}
        output = self.backbone.output_class(**values)
        return output if wants_a_dict(given, model) else output.to_tuple()

    def _may_share_prompts(self, device: torch.device) -> bool:
        backbone = self.backbone
        if is_hooked(backbone.owner) or backbone.has_an_adapter_per_row():
            return False
        backbone.notice_new_forwards()
        backbone.verify(device)
        return not backbone.adds_noise()

    def _with_shared_keys(self, given: Arguments) -> object:
        """The stock call, if its checkpoints would give another gradient than those of a pack."""
        model = self.runner.model
        learns = torch.is_grad_enabled() and model.training and given.keys().isdisjoint(CACHES)
        if not (savings := savings_with_shared_keys(inventory_of(model)) if learns else {}):
            return None
        with patched(saving_patches(model, savings)):
            return self.runner.stock(**given)

    def _announce(self, packed: Packed | None) -> None:
        """At the first packed batch; and before that, if training begins with one in which there is nothing to save."""
        said = vars(self.backbone.owner).setdefault(_SAID, set())
        if "savings" in said or (what := "nothing" if packed is None else "savings") in said:
            return
        said.add(what)
        text = "This batch has no padding and no shared prefix, so there is nothing to save in it"
        if packed is not None:
            computed, positions = packed.pack.computed_tokens, packed.rows.real.size
            saved = 1 - computed / positions
            text = f"Of this batch's {positions:,} positions it computed {computed:,}, and so saved {saved:.0%}"
        say(f"hf_pack: packing is on for {type(self.backbone.owner).__name__}. {text}.")

    def _repadded(self, rows: Rows, nearest: torch.Tensor, caller: _Caller, flat: torch.Tensor) -> torch.Tensor:
        padded = flat.index_select(0, nearest.to(flat.device)).unflatten(0, rows.real.shape)
        if not rows.padded:
            return padded
        self.padded_calls += 1
        real = on_device(rows.real, flat.device)
        if caller.disturbed is not None:
            caller.disturbed.append(rows)
            return padded.where(real[..., None], 1 - 3 * padded.roll(1, -1))
        if padded.requires_grad:
            padded.register_hook(partial(self._watch, real))
        return padded

    def _watch(self, real: torch.Tensor, grad: torch.Tensor) -> None:
        """A head that reads only a row's edge gets the real token there, as it would alone. That is not a fault.

        After the first time, a GPU's answer waits for the next call, where the host has to wait anyway.
        """
        read = grad.abs().amax(-1).nan_to_num(0.0, 0.0) > 0
        flag = ((read & ~real).any(1) & (read & real).any(1)).any()[None]
        earlier, self._padding_read = self._padding_read, flag[:0]
        if earlier is not None and not grad.is_cpu:
            self._padding_read = flag | earlier.any()
        elif flag.item():
            raise RuntimeError(_READS_PADDING)


class PaddedModel(_PaddedForward):
    def __init__(self, runner: Runner, backbones: list[PaddedBackbone], traits: Traits | None) -> None:
        """`traits` are None unless transformers wrote the head, so that it is known to leave padding alone."""
        super().__init__(runner)
        self._backbones, self._traits = backbones, traits
        self._pools = None if traits is None else traits.pooled or traits.has_decoder  # None until it has been tried
        self._chunked = ChunkedLoss(runner, traits) if traits and traits.head_kind.over_vocabulary else None

    def _run(self, args: Positional, kwargs: Arguments, caller: _Caller) -> object:
        model, traits = self.runner.model, self._traits
        if kwargs.get("fused_lm_head"):  # TRL's, which reads targets alone
            return None
        if self._pools is None and Parallel.of(model).can_retry:
            return self._with_a_trial(args, kwargs, caller._replace(pools=True))
        given = {} if traits is None else self.named(args, kwargs)
        rows = None if any(name in given for name in CACHES) else Rows.of(given)
        if caller.compiled and (rows is None or not rows.padded):
            return None
        learns = traits is not None and not _is_frozen(model)
        with _called_by(caller._replace(pools=caller.pools or bool(self._pools), learns=learns)):
            output = None if traits is None or rows is None else self._with_a_known_head(given, rows, traits)
            return self.runner.stock(*args, **kwargs) if output is None else output

    def _with_a_known_head(self, given: Arguments, rows: Rows, traits: Traits) -> object:
        spans = traits.spans and rows.padded
        if not spans and not has_values(given.get("labels")):
            return None
        if is_hooked(self._backbones[0].backbone.owner):
            self._backbones[0].fall_back(HOOKED)
            return None
        if spans:
            return span_output(self.runner, given, rows)
        if rows.padded and not self._pools:
            edited = without_first_labels(given, rows) if traits.causal else given
            targets = edited["labels"].cpu().numpy() != IGNORE
            if (targets[:, 1:] & ~rows.real[:, :-1] if traits.causal else targets & ~rows.real).any():
                self._backbones[0].fall_back("its labels make targets of padding; set those to -100")
                with running():
                    return self.runner.stock(**given)
            given = edited
        output = None if self._chunked is None else self._chunked(given)
        return self.runner.stock(**given) if output is None else output

    def _with_a_trial(self, args: Positional, kwargs: Arguments, caller: _Caller) -> object:
        """At a user's head's first padded batch: if other values at the padding change its outputs, it stays stock."""
        model, stock, disturbed, runs = self.runner.model, self.runner.stock, list[Rows](), []
        fresh = partial(_copied, _copied(args))  # a forward may edit a dict that it is given
        before = sum(backbone.padded_calls for backbone in self._backbones)
        with _called_by(caller):
            output = stock(*args, **kwargs)
        if sum(backbone.padded_calls for backbone in self._backbones) == before:
            return output
        for batches in (None, disturbed):
            settings = patched(off_zero(model) + without_randomness(model))
            device = next(model.parameters()).device
            with evaluating(model, device), settings, _called_by(caller._replace(disturbed=batches)):
                runs.append(_tensors(stock(*fresh(), **kwargs)))
        torch.clear_autocast_cache()
        same = partial(torch.allclose, rtol=1e-3, atol=1e-5, equal_nan=True)
        self._pools = all(map(same, *runs))
        if not all(map(same, *([_at_real_positions(values, disturbed) for values in run] for run in runs))):
            self._backbones[0].fall_back("its outputs depend on the hidden states of padding")
            for backbone in self._backbones:
                backbone.enabled = False
        elif self._pools or not any(_is_frozen(backbone.runner.model) for backbone in self._backbones):
            return output
        return stock(*fresh(), **kwargs)


class LazyCache:
    """Stands for the cache that a config asks for by default. Hardly anybody reads it, so it is made on first use."""

    def __init__(self, name: str, stock_call: Callable[..., ModelOutput]) -> None:
        self._name, self._stock_call, self._cache = name, stock_call, None

    def get(self) -> Cache:
        if self._cache is None:
            with running():
                self._cache = self._stock_call(use_cache=True, return_dict=True)[self._name]
        return self._cache

    def __len__(self) -> int:
        return len(self.get())

    def __iter__(self) -> Iterator[object]:
        return iter(self.get())

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not (name == "layers" or hasattr(DynamicCache, name)):
            raise AttributeError(name)
        return getattr(self.get(), name)


def _wrap_inside(module: nn.Module, owner: nn.Module) -> list[PaddedBackbone]:
    """The outermost transformers models in `module`: their backbones, and the heads around those."""
    parts = list(_backbones(module)) if isinstance(module, PreTrainedModel) else []
    if not parts:
        return [backbone for child in module.children() for backbone in _wrap_inside(child, owner)]
    for part in parts:
        if _OURS not in vars(part):  # two heads may share it
            _install(part, PaddedBackbone(Runner(part), owner))
    backbones = [vars(part)[_OURS] for part in parts]
    if _OURS not in vars(module):
        _install(module, PaddedModel(Runner(module), backbones, _traits_if_stock(module)))
    return backbones


def _backbones(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Those inside the backbone too, as some heads call a part of it. A decoder's few tokens stay padded."""
    base = model.base_model
    if getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters_of(type(base).forward):
        base = model.get_encoder()
    inner = [part for part in base.modules() if isinstance(part, PreTrainedModel)]
    if base is model and len(inner) > 1 and not _has_stock_forward(type(model)):
        return  # a user's own, whose backbone has another name
    for part in inner:
        names = parameters_of(type(part).forward)
        if (
            part.main_input_name == "input_ids"
            and "input_ids" in names
            and not (takes_labels(part) or "return_loss" in names)
        ):
            yield part


def _traits_if_stock(model: PreTrainedModel) -> Traits | None:
    try:
        return read_traits(model) if _has_stock_forward(type(model)) and "forward" not in vars(model) else None
    except ValueError:  # a head that we do not know
        return None


def _has_stock_forward(kind: type[nn.Module]) -> bool:
    return kind.forward.__module__.startswith("transformers.") and is_library_code(kind.forward)


def _install(module: nn.Module, forward: Installed) -> None:
    module.forward = vars(module)[_OURS] = forward
    vars(module)[_REPLICATE] = refuse_data_parallel  # a replica would call the original's forward


@contextmanager
def _called_by(caller: _Caller) -> Iterator[None]:
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


def _is_frozen(model: nn.Module) -> bool:
    """While something else may learn from its outputs. What runs under `no_grad` is the script's to mask."""
    return torch.is_grad_enabled() and not any(weight.requires_grad for weight in model.parameters())


def _copied(args: Positional) -> Positional:
    return tuple(copy(value) if isinstance(value, Mapping) else value for value in args)


def _tensors(value: object) -> list[torch.Tensor]:
    """Also those in a mapping that PyTorch does not know, such as a tokenizer's `BatchEncoding`."""
    leaves = tree_leaves(value)
    inside = [tensor for leaf in leaves if isinstance(leaf, Mapping) for tensor in _tensors(dict(leaf))]
    return [leaf.float() for leaf in leaves if has_values(leaf)] + inside


def _at_real_positions(values: torch.Tensor, batches: list[Rows]) -> torch.Tensor:
    for rows in batches:
        if values.shape[:2] == rows.real.shape or values.shape[:1] == (rows.real.size,):
            return values.reshape(rows.real.size, -1)[on_device(rows.real.ravel(), values.device)]
    return values
