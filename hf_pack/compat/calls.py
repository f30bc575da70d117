"""What can be done with a padded call: `pack_call` makes it a pack, or says why it has to run as it is."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils import ModelOutput

from hf_pack.core.example import MAIN, Example, TokenSequence
from hf_pack.core.hooks import is_hooked, is_library_code
from hf_pack.core.modes import running
from hf_pack.core.pack import Pack, row_tensors
from hf_pack.core.patches import Patch
from hf_pack.core.progress import CHECKING, progress
from hf_pack.core.rows import CACHES, Arguments, Rows, has_values
from hf_pack.model import families
from hf_pack.model.inspection import evaluating, routes, text_config
from hf_pack.model.parallel import Parallel
from hf_pack.model.runner import Runner
from hf_pack.model.verification.baseline import zero_rates
from hf_pack.planning.prefixes import find_sharing

HOOKED = (
    "a hook of yours expects padded batches. If it treats each token by itself, or only looks and can do with one row "
    "of real tokens, set couples_examples = False on the hook, or on the model before enable_packing"
)
PACKED_TWICE = (
    "its batches are packed or flattened already. Remove packing=True and padding_free=True, or the collator that "
    "flattens: enable_packing takes padded batches"
)
UNWATCHED = (
    "its backbone is frozen, so a loss that reads the padding would go unnoticed. Call the backbone under "
    "torch.no_grad(), and pool with the mask"
)
_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "use_cache", "return_dict"}
_FOR_THE_HEAD = {"labels", "shift_labels", "num_items_in_batch"}  # some heads pass on all that they are given
_FOR_THE_DECODER = {"decoder_input_ids", "decoder_attention_mask"}
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Backbone:
    """What is known of a backbone: what it returns, and which hooks it was verified with."""

    def __init__(self, runner: Runner, owner: nn.Module) -> None:
        """`owner` is the model that the script holds, and that adapters will be added to."""
        self.runner, self.owner = runner, owner
        self.output_class: type = tuple
        self.fields: list[str] = []
        self.edited = False  # by a hook that is newer than the verification
        self._adapters: tuple[str, ...] | None = None
        self._rates = zero_rates(runner.model)

    def verify(self, device: torch.device) -> None:
        """Again once adapters were added, or a hook has turned out to edit. One that only looks changes no result."""
        model, adapters = self.runner.model, tuple(vars(self.owner).get("peft_config") or ())
        if self.edited or adapters != self._adapters:
            self.runner.forget()
            self.edited, self._adapters = False, adapters
            self._tables = [(module, name) for module in list(model.modules())[1:] for name in _FORWARD_HOOKS]
            self._verified_hooks = {key for module, name in self._tables for key in vars(module)[name]}
            self._rates = zero_rates(model)
            with progress(CHECKING):
                self.runner.verified(device)
        self.runner.verified(device)
        if not self.fields:
            self.output_class, self.fields = _usual_output(self.runner, device)

    def adds_noise(self) -> bool:
        """Dropout's and NEFTune's differs from row to row, which a script such as R-Drop relies on."""
        rates = [(holder, name) for holder, name, _ in self._rates if isinstance(holder, nn.Module)]
        rates.append((self.runner.model.get_input_embeddings(), "neftune_noise_alpha"))  # type: ignore[operator]
        return any(module.training and getattr(module, name, 0.0) for module, name in rates)

    def watching_hooks(self) -> Iterator[Patch]:
        """Under these, a new hook that edits sets `edited`."""
        for module, name in self._tables:
            if new := vars(module)[name].keys() - self._verified_hooks:
                table = vars(module)[name]
                yield Patch(module, name, table | {key: partial(self._watch, table[key]) for key in new})

    def _watch(self, hook: Callable[..., object], *call: object) -> object:
        tensors = [leaf for leaf in tree_leaves(call[1:]) if isinstance(leaf, torch.Tensor)]
        versions = [(tensor, None if tensor.is_inference() else tensor._version) for tensor in tensors]
        result = hook(*call)
        in_place = any(version is None or tensor._version != version for tensor, version in versions)
        self.edited |= in_place or result is not None
        return result


class Packed(NamedTuple):
    pack: Pack
    rows: Rows
    options: Arguments  # passed on to the backbone


def pack_call(given: Arguments, backbone: Backbone, can_watch: bool) -> Packed | str | None:
    """A text is the reason why not. None needs no warning: the stock path is as fast, or the call decodes.

    Unless the caller `can_watch` the gradient, a loss could read the states of padding and nobody would notice.
    """
    model = backbone.runner.model
    if given.get("use_cache") and not model.training:
        return None
    packed = _without_padding(given, backbone)
    # Sharded ranks have to verify at the same call, and none may while one has a hook, which would see the probe.
    hooked, any_packs = Parallel.of(model).agree(max, (is_hooked(backbone.owner), isinstance(packed, Packed)))
    if any_packs and not hooked:
        backbone.verify(given["input_ids"].device)
    if not isinstance(packed, Packed):
        return packed
    pack, rows, options = packed
    if hooked:
        return HOOKED
    if rows.padded and not can_watch:
        return UNWATCHED
    if extra := set(backbone.fields) - {"last_hidden_state", "pooler_output", "hidden_states", *CACHES}:
        return f"its backbone returns {', '.join(sorted(extra))}"
    traits, report = backbone.runner.verified(given["input_ids"].device)
    if not report.exact:
        return str(report)
    if (positions := given.get("position_ids")) is not None:
        usual = row_tensors(pack, traits)["position_ids"][0].numpy()
        if positions.ndim != 2 or not np.array_equal(np.concatenate(rows.unpadded(positions)), usual):
            return "a call has position_ids of its own"
    if pack.sharing is not None and report.strategy.sharing and not backbone.adds_noise():
        return packed
    return Packed(pack.replace(sharing=None), rows, options) if rows.padded else None


def can_chunk_loss(given: Arguments, runner: Runner) -> bool:
    """For a language model whose forward transformers wrote: whether its loss is the usual one, for this call too."""
    model, labels = runner.model, given["labels"]
    asked = {name for name, value in given.items() if value is not False} - _INPUTS - _FOR_THE_DECODER
    if asked - {"labels", "num_items_in_batch", "output_hidden_states"} or not wants_a_dict(given, model):
        return False
    if not torch.is_grad_enabled() or labels.ndim != 2 or routes(model):
        return False
    if model.loss_function not in LOSS_MAPPING.values() or not is_library_code(model.loss_function):
        return False
    if not Parallel.of(model).can_retry:  # the head is called once for each chunk
        return False
    report = runner.verified(given["input_ids"].device, announces=False)[1]
    return report.exact and report.strategy.split_head and not report.strategy.own_loss


def wants_a_dict(given: Arguments, model: nn.Module) -> bool:
    return given.get("return_dict", getattr(model.config, "return_dict", True))


def _without_padding(given: Arguments, backbone: Backbone) -> Packed | str | None:
    """As far as the arguments tell."""
    model, positions = backbone.runner.model, given.get("position_ids")
    unmasked = "attention_mask" not in given
    if "cu_seq_lens_q" in given or (unmasked and has_values(positions) and (positions[..., 1:] == 0).any()):
        return PACKED_TWICE
    if unmasked and len(given.get("input_ids", ())) < 2:
        return None
    if (rows := Rows.of(given)) is None:
        return "a call has inputs_embeds, or an attention_mask that is more than padding"
    ids = rows.unpadded(given["input_ids"])
    types = rows.unpadded(given["token_type_ids"]) if "token_type_ids" in given else [None] * len(ids)
    sequences = [TokenSequence(row, None, row_types) for row, row_types in zip(ids, types, strict=True)]
    sharing = find_sharing([sequence.inputs for sequence in sequences])
    if not rows.padded and sharing is None:
        return None
    if vars(backbone.owner).get("peft_config") and _has_an_adapter_per_row(model):
        return "a call has adapter_names"
    options = {name: given[name] for name in given.keys() - _INPUTS - _FOR_THE_HEAD}
    for name in ("output_hidden_states", "output_attentions", "output_router_logits"):
        if options.pop(name, getattr(text_config(model), name, False)):
            options[name] = True
    unusual = {name for name, value in options.items() if not isinstance(value, bool | int | float | str)}
    if unusual := unusual | (options.keys() & {"output_attentions", "is_causal"}):
        return f"a pack cannot take {', '.join(sorted(unusual))}"
    return Packed(Pack([Example({MAIN: sequence}) for sequence in sequences], sharing=sharing), rows, options)


def _has_an_adapter_per_row(model: nn.Module) -> bool:
    """PEFT passes `adapter_names` through hooks on its layers."""
    layer = next((module for module in model.modules() if "_active_adapter" in vars(module)), None)
    hooks = () if layer is None else layer._forward_pre_hooks.values()
    return any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks)


def _usual_output(runner: Runner, device: torch.device) -> tuple[type, list[str]]:
    """The class of the stock output, and what it holds."""
    model, ids = runner.model, torch.arange(4, 8, device=device)[None]
    plain = {"output_attentions": False, "output_router_logits": False, "return_dict": True}
    asked = {name: value for name, value in plain.items() if getattr(model.config, name, value) != value}
    with running(), evaluating(model, device):
        try:
            output = runner.stock(input_ids=ids, use_cache=True, **asked)
        except (TypeError, ValueError):  # it has no cache
            output = runner.stock(input_ids=ids, **asked)
        fields = list(output) if isinstance(output, ModelOutput) else ["a tuple"]
        if "pooler_output" in fields and not _pools_the_first_token(model, output):
            fields.append("a pooler of its own")
    torch.clear_autocast_cache()
    return type(output), fields


def _pools_the_first_token(model: nn.Module, output: ModelOutput) -> bool:
    try:
        again = families.pooled(model, output.last_hidden_state[:, :1])
    except (AttributeError, TypeError, RuntimeError):
        return False
    return again.shape == output.pooler_output.shape and torch.allclose(again, output.pooler_output, 2e-2, 2e-3)
