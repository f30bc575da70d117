"""What a script has attached to a backbone since it was verified, and whether its layers draw random numbers.

JOINED A backbone that removes the padding, runs its rows as a pack, and pads its outputs again.

A padded position gets a copy of the nearest real one's state, so whatever is computed from it stays finite. A loss that
depends on such a copy would differ from the stock one, so its gradient there is watched.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache
from transformers.utils import ModelOutput

from hf_pack.compat.calls import Rows
from hf_pack.core.example import MAIN, Example, TokenSequence
from hf_pack.core.modes import Patch, is_running, lock_of, patched, running
from hf_pack.core.pack import Pack, on_device, row_tensors
from hf_pack.model import families
from hf_pack.model.inspection import evaluating, is_sharded, text_config
from hf_pack.model.runner import Runner
from hf_pack.model.verification.baseline import without_randomness
from hf_pack.planning.prefixes import find_sharing
from hf_pack.training.forward import Installed

_TABLES = ("_forward_hooks", "_forward_pre_hooks")


class Attached:
    """A hook that only looks changes no result. One that edits has to be verified like the rest of the model."""

    def __init__(self, backbone: nn.Module) -> None:
        self._tables = [(module, name) for module in list(backbone.modules())[1:] for name in _TABLES]
        self._verified = {key for module, name in self._tables for key in vars(module)[name]}
        rates = [patch for patch in without_randomness(backbone) if type(patch.value) is float]
        self._rates = [(patch.target, patch.attribute) for patch in rates if isinstance(patch.target, nn.Module)]
        self.edited = False

    def has_dropout(self) -> bool:
        return any(module.training and getattr(module, name, 0.0) for module, name in self._rates)

    def watching(self) -> list[Patch]:
        """Under these, a new hook that edits sets `edited`."""
        hooked = [(module, name, table) for module, name in self._tables if (table := vars(module)[name])]
        return [
            Patch(
                module,
                name,
                {key: hook if key in self._verified else partial(self._watch, hook) for key, hook in table.items()},
            )
            for module, name, table in hooked
            if not self._verified.issuperset(table)
        ]

    def _watch(self, hook: Callable[..., Any], *call: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(call[1:]) if isinstance(leaf, torch.Tensor)]
        versions = [None if tensor.is_inference() else tensor._version for tensor in tensors]
        result = hook(*call)
        in_place = any(
            version is None or tensor._version != version for tensor, version in zip(tensors, versions, strict=True)
        )
        self.edited |= in_place or result is not None
        return result


def has_an_adapter_per_row(backbone: nn.Module) -> bool:
    """PEFT passes `adapter_names` through hooks on its layers."""
    layer = next((module for module in backbone.modules() if "_active_adapter" in vars(module)), None)
    hooks = () if layer is None else layer._forward_pre_hooks.values()
    return any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks)


CACHES = ("cache", "past_key_values", "cache_params")
WATCHED_WHEN_FROZEN = 8  # calls; a head that starts at zero sends no gradient in the first
_HANDLED = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "use_cache", "return_dict")
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch")  # some heads pass on all that they are given
_READS_PADDING = (
    "The loss depends on hidden states at padded positions, which enable_packing does not compute. Leave padding "
    "out of it: set those labels to -100, and with left padding each row's first label too. Or call "
    "disable_packing(model)."
)


class PaddedBackbone(Installed):
    def __init__(self, runner: Runner, owner: nn.Module) -> None:
        """`owner` is the model that adapters will be added to."""
        super().__init__(runner)
        self.enabled, self.owner = True, owner
        self.seen: list[Rows] | None = None  # during a trial: the batches that were packed
        self.padded_calls, self.compiles = 0, False
        self.disturbs = False  # during a trial: padded positions get other values
        self._adapters: tuple[str, ...] = ()
        self._template: tuple[type, tuple[str, ...]] | None = None
        self._warned: set[str] = set()
        self._padding_read: torch.Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            output = self._packed(True, args, kwargs) if self.enabled else None
            return self.runner.stock(*args, **kwargs) if output is None else output
        if not self.enabled or is_running() or torch.jit.is_tracing():
            return self.runner.stock(*args, **kwargs)
        with lock_of(self.runner.model):
            kwargs = {name: value.get() if isinstance(value, LazyCache) else value for name, value in kwargs.items()}
            output = self._packed(self.compiles, args, kwargs)
            return self.runner.stock(*args, **kwargs) if output is None else output

    def fall_back(self, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            warnings.warn(
                f"hf_pack: {type(self.owner).__name__} runs padded, as without enable_packing: {why}.", stacklevel=2
            )

    @torch.compiler.disable
    def _packed(self, compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None where the stock path is as fast, or is the only right one."""
        model, given = self.runner.model, self.named(args, kwargs)
        if any(name in given for name in CACHES) or (given.get("use_cache") and not model.training):
            return None
        if (flag := self._padding_read) is not None and flag.numel():
            self._padding_read = flag[:0]
            if flag.item():
                raise RuntimeError(_READS_PADDING)
        if is_sharded(model) and "input_ids" in given:  # every rank has to verify at the same call
            self._set_up(given["input_ids"].device)
        if "attention_mask" not in given and len(given.get("input_ids", ())) < 2:
            return None
        if (rows := Rows.of(given.get("input_ids"), given.get("attention_mask"))) is None:
            return self.fall_back("a call has inputs_embeds, or an attention_mask that is more than padding")
        ids = given["input_ids"]
        types = rows.unpadded(given["token_type_ids"]) if "token_type_ids" in given else [None] * len(ids)
        pack = Pack(
            [
                Example({MAIN: TokenSequence(row, None, kinds)})
                for row, kinds in zip(rows.unpadded(ids), types, strict=True)
            ]
        )
        sharing = find_sharing([sequence.inputs for sequence in pack.sequences])
        if not rows.padded and sharing is None:
            return None
        if vars(self.owner).get("peft_config") and has_an_adapter_per_row(model):
            return self.fall_back("a call has adapter_names")
        kind, fields = self._set_up(ids.device)
        traits, report = self.runner.verified(ids.device)
        pack = pack.replace(sharing=sharing if report.strategy.sharing and not self._adds_noise() else None)
        options = {name: value for name, value in given.items() if name not in (*_HANDLED, *_FOR_THE_HEAD)}
        for name in ("output_hidden_states", "output_attentions", "output_router_logits"):
            if options.pop(name, getattr(text_config(model), name, False)):
                options[name] = True
        if why := self._obstacle(options, fields, report.exact):
            return self.fall_back(why)
        if "position_ids" in given:
            positions, usual = given["position_ids"], row_tensors(pack, traits)["position_ids"][0].numpy()
            if positions.ndim != 2 or not np.array_equal(np.concatenate(rows.unpadded(positions)), usual):
                return self.fall_back("a call has position_ids of its own")
        if not rows.padded and pack.sharing is None:
            return None

        with patched(self._attached.watching()):
            states = self.runner.run(pack, {}, options, compiled)
        if self._attached.edited:
            self._forget()
            return self._packed(compiled, args, kwargs)
        repad = partial(self._repadded, rows, on_device(rows.nearest, states.device))
        values: dict[str, Any] = {"last_hidden_state": repad(states.values)}
        if "pooler_output" in fields:
            values["pooler_output"] = families.pooled(model, states.pool("first")[:, None])
        if states.hidden_states is not None:
            values["hidden_states"] = tuple(map(repad, states.hidden_states))
        if given.get("use_cache", getattr(text_config(model), "use_cache", False)):
            values |= {name: LazyCache(name, partial(self.runner.stock, **given)) for name in CACHES if name in fields}
        output = kind(**values)
        return output if given.get("return_dict", getattr(model.config, "return_dict", True)) else output.to_tuple()

    def _obstacle(self, options: dict[str, Any], fields: tuple[str, ...], exact: bool) -> str | None:
        unusual = [name for name, value in options.items() if not isinstance(value, bool | int | float | str)]
        unusual += [name for name in ("output_attentions", "output_router_logits", "is_causal") if name in options]
        if unusual:
            return f"a pack cannot take {', '.join(unusual)}"
        if extra := set(fields or ["a tuple"]) - {"last_hidden_state", "pooler_output", "hidden_states", *CACHES}:
            return f"its backbone returns {', '.join(sorted(extra))}"
        return None if exact else str(self.runner.last)

    def _set_up(self, device: torch.device) -> tuple[type, tuple[str, ...]]:
        """The class of the backbone's output, and its fields. The first call finds them out."""
        model, adapters = self.runner.model, tuple(vars(self.owner).get("peft_config") or ())
        if adapters != self._adapters:
            self._adapters = adapters
            self._forget()
        self.runner.verified(device)
        if self._template is None:
            off = {"output_attentions": False, "output_router_logits": False, "return_dict": True}
            with running(), evaluating(model, device):
                ids = torch.arange(4, 8, device=device)[None]
                asked = {name: value for name, value in off.items() if getattr(model.config, name, value) != value}
                try:
                    output = self.runner.stock(input_ids=ids, use_cache=True, **asked)
                except (TypeError, ValueError):  # it has no cache
                    output = self.runner.stock(input_ids=ids, **asked)
                fields = tuple(output) if isinstance(output, ModelOutput) else ()
                if "pooler_output" in fields and not _pools_the_first_token(model, output):
                    fields = (*fields, "a pooler of its own")
            torch.clear_autocast_cache()
            self._template = type(output), fields
        return self._template

    @cached_property
    def _attached(self) -> Attached:
        return Attached(self.runner.model)

    def _forget(self) -> None:
        self.runner.forget()
        vars(self).pop("_attached", None)

    def _adds_noise(self) -> bool:
        """Dropout's and NEFTune's differs from row to row, which a script such as R-Drop relies on."""
        if self._attached.has_dropout():
            return True
        embeddings = self.runner.model.get_input_embeddings()  # type: ignore[operator]
        return bool(getattr(embeddings, "neftune_noise_alpha", None)) and embeddings.training

    def _repadded(self, rows: Rows, nearest: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
        padded = flat.index_select(0, nearest.to(flat.device)).unflatten(0, rows.real.shape)
        if not rows.padded:
            return padded
        real, self.padded_calls = on_device(rows.real, flat.device), self.padded_calls + 1
        if self.seen is not None:
            self.seen.append(rows)
            return padded.where(real[..., None], 1 - 3 * padded.roll(1, -1)) if self.disturbs else padded
        if torch.is_grad_enabled() and self.padded_calls <= WATCHED_WHEN_FROZEN:
            padded.requires_grad_()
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


class LazyCache:
    """Stands for the cache that a config asks for by default. Hardly anybody reads it, so it is made on first use."""

    def __init__(self, name: str, stock_call: Callable[..., Any]) -> None:
        self._name, self._stock_call, self._cache = name, stock_call, None

    def get(self) -> Any:
        if self._cache is None:
            with running():
                self._cache = self._stock_call(use_cache=True, return_dict=True)[self._name]
        return self._cache

    def __len__(self) -> int:
        return len(self.get())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.get())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name == "layers" or hasattr(DynamicCache, name)):
            raise AttributeError(name)
        return getattr(self.get(), name)


def _pools_the_first_token(model: nn.Module, output: ModelOutput) -> bool:
    try:
        again = families.pooled(model, output.last_hidden_state[:, :1])
    except (AttributeError, TypeError, RuntimeError):
        return False
    return again.shape == output.pooler_output.shape and torch.allclose(again, output.pooler_output, 2e-2, 2e-3)
