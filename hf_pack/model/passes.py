"""A pack whose loss has to see all its examples at once, in the memory of one pass.

Each pass but the last is checkpointed as a whole: it keeps only its outputs, and runs again when backward reaches it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from hf_pack.core.pack import Pack, Passes
from hf_pack.model.call import Call
from hf_pack.model.patches import as_now, lock_of
from hf_pack.model.states import POOLINGS, States
from hf_pack.planning.prefixes import find_sharing
from hf_pack.planning.sampler import pack_in_order

CHANGED = 2e-3  # more than a repeated sum differs by


class PassChanged(RuntimeError):
    """A pass gave other outputs when backward ran it again."""


def run_in_passes(run: Callable[[Call], States], call: Call, passes: Passes) -> States:
    pools_only = passes.pools_only and call.traits.headless and not call.options.get("output_hidden_states")
    groups = list(pack_in_order(call.pack.examples, lambda example: example.tokens, passes.tokens))
    parameters = list(call.model.parameters())
    # Checkpointing restores the random state of the devices that its arguments are on.
    devices = {tensor.device: tensor.new_empty(0) for tensor in (call.tensors["input_ids"], *parameters)}
    settings = as_now(call.model)
    samples: dict[Pack, torch.Tensor] = {}

    def one_pass(part: Call, *_: torch.Tensor) -> States:
        with lock_of(call.model), settings() if part.pack in samples else nullcontext():
            states = run(part)
        sample = states.computed.detach()[-1].float().clone()
        if (first := samples.setdefault(part.pack, sample)) is not sample:
            _refuse_change(sample, first, states.computed.dtype)
        return replace(states, rows=None, pools={how: states.pool(how) for how in POOLINGS}) if pools_only else states

    results: list[States] = []
    start = 0
    for examples in groups:
        pack = Pack(examples)
        pack.sharing = call.pack.sharing and find_sharing([sequence.inputs for sequence in pack.sequences])
        stop = start + sum(pack.lengths)
        part = replace(call, pack=pack, tensors={name: tensor[start:stop] for name, tensor in call.tensors.items()})
        if examples is groups[-1] or not torch.is_grad_enabled():
            results.append(one_pass(part))
        else:
            with set_checkpoint_early_stop(False):
                results.append(checkpoint(one_pass, part, *devices.values(), use_reentrant=False))
        if examples is not groups[-1]:
            results[-1].head = None  # it holds the backbone's output, and the last one serves all
        torch.clear_autocast_cache()  # or the passes' gradients would be added up in half precision
        start = stop
    return _joined(call, results)


def _refuse_change(again: torch.Tensor, first: torch.Tensor, dtype: torch.dtype) -> None:
    if (again - first).norm() > max(CHANGED, 4 * torch.finfo(dtype).eps) * first.norm():
        raise PassChanged(
            "The model was changed between a pass and its backward, which has to run that pass again. Undo the change "
            "before the loss is returned, or raise max_tokens_per_forward so that a batch is one pass."
        )


def _joined(call: Call, parts: list[States]) -> States:
    last = parts[-1]
    whole = call.states(None if last.rows is None else torch.cat([part.values for part in parts]), last.head)
    whole.pools = last.pools and {how: torch.cat([part.pool(how) for part in parts]) for how in last.pools}
    whole.hidden_states = tuple(map(torch.cat, zip(*(part.hidden_states or () for part in parts), strict=True))) or None
    if losses := [part.router_loss * part.pack.tokens for part in parts if part.router_loss is not None]:
        whole.router_loss = torch.stack(losses).sum() / call.pack.tokens
    return whole
