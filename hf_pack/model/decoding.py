"""A backbone's calls while it generates: what prompts have in common is computed once, and a finished text no more.

The caller's own cache is filled, and the outputs keep their shape, so `generate` goes on as it would have. There are
three ways to take the first step. Each is compared with the stock step, and with the one after it, before it is used.

- Packed: the prompts run as one row with shared prefixes, and each layer's keys go into the cache as padded rows.
- Distinct: equal prompts run once, and the cache is expanded as for beams. This serves any kind of layer.
- Continued: a lone prompt goes on from a copy of the cache of a beginning that many prompts have.
"""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers import DynamicCache, GenerationConfig
from transformers.utils import ModelOutput

from hf_pack.core.example import MAIN, Example, TokenSequence
from hf_pack.core.hooks import watching_users
from hf_pack.core.modes import checked_indices, running
from hf_pack.core.pack import Pack, on_device, positions_of
from hf_pack.core.patches import Forward, patched
from hf_pack.core.rows import CACHES, Arguments, Rows
from hf_pack.model.inputs import Layout
from hf_pack.model.inspection import evaluating
from hf_pack.model.parallel import Parallel
from hf_pack.model.runner import Runner
from hf_pack.model.verification import Verification
from hf_pack.planning.prefixes import find_sharing

Way = Callable[[Arguments], ModelOutput | None]  # None: it does not suit these prompts, and the cache is untouched

_BY_ROW = ("input_ids", "attention_mask", "position_ids")
_HOLD_KEYS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")  # and nothing else
_UNFINISHED = "_hf_pack_unfinished"
_BEGINNING = [5, 9, 6, 11, 7, 10, 8, 12]
_PROBE = [[*_BEGINNING, 6, 7, 9], [*_BEGINNING, 10, 5], [*_BEGINNING, 6, 7, 9]]


@dataclass
class Beginning:
    ids: np.ndarray
    states: torch.Tensor | None = None
    cache: DynamicCache | None = None


@dataclass
class _Unfinished:
    """The rows of a batch that its cache still holds."""

    rows: np.ndarray
    stops: list[int]


class Decoder:
    def __init__(self, runner: Runner, stock: Forward, beginning: np.ndarray | None = None) -> None:
        """`stock` is the backbone's forward. The `runner` is the backbone's, or that of the model around it."""
        self._runner, self._stock = runner, stock
        self._beginning = None if beginning is None else Beginning(beginning)
        self._report: Verification | None = None
        self._outputs: dict[str, type | None] = {}  # for each way that was tried, its class of output, if it is exact

    def step(
        self, given: Arguments, stops: Callable[[], Collection[int]], may: Callable[[], bool] = lambda: True
    ) -> ModelOutput | None:
        """A call with a cache. None leaves it to the stock forward.

        A text that reaches one of the `stops` is never read any further. `may` has the last word on a first step.
        """
        if not _is_first_step(given):
            return self._next_step(given)
        if not (self._gains(given, tokens := stops()) and may()):
            return None
        cache, edits = _cache_of(given), list[None]()
        empty = deepcopy(vars(cache))
        with patched(watching_users(self._runner.model, partial(edits.append, None))):
            output = self._first_step(given, tokens)
        if edits:  # a hook may steer each prompt's last position, which one row does not have
            cache.__dict__, output = empty, None
        return output

    def _gains(self, given: Arguments, stops: Collection[int]) -> bool:
        """Of a first step: whether its prompts have something in common, or some may finish before others."""
        rows = Rows.of(given)
        if rows is None or not (rows.real[:, -1].all() and _is_plain(given)):
            return False
        if not Parallel.of(self._runner.model).can_retry:
            return False
        prompts = rows.unpadded(given["input_ids"])
        if len(prompts) == 1:
            return self._beginning is not None
        return bool(stops) or len(_firsts(given)[0]) < len(prompts) or find_sharing(prompts) is not None

    def _first_step(self, given: Arguments, stops: Collection[int]) -> ModelOutput | None:
        traits, report = self._runner.verified(given["input_ids"].device, announces=False)
        if report is not self._report:
            self._report, self._outputs = report, {}
        if not report.exact:
            return None
        shares = report.strategy.sharing and given["input_ids"].shape[1] <= (traits.rescales_above or np.inf)
        if len(given["input_ids"]) == 1:
            probed = partial(self._continued, Beginning(np.array(_BEGINNING)))
            exact = shares and self._is_exact("continued", probed, given, _PROBE[:1])
            return self._continued(self._beginning, given) if exact and self._beginning else None
        holds_keys = all(type(layer).__name__ in _HOLD_KEYS for layer in _cache_of(given).layers)
        flat = shares and holds_keys and report.strategy.layout is Layout.FLAT
        packs = flat and self._is_exact("packed", self._packed, given, _PROBE)
        selects = self._is_exact("distinct", self._distinct, given, _PROBE)
        output = self._packed(given) if packs else None
        if selects and stops:
            vars(_cache_of(given))[_UNFINISHED] = _Unfinished(np.arange(len(given["input_ids"])), list(stops))
        return self._distinct(given) if output is None and selects else output

    def _next_step(self, given: Arguments) -> ModelOutput | None:
        """A finished row gets the state of another, which nobody reads."""
        cache, ids = _cache_of(given), given.get("input_ids")
        if ids is None or (unfinished := getattr(cache, _UNFINISHED, None)) is None:
            return None
        going_on = np.flatnonzero(~np.isin(ids[:, -1].cpu().numpy()[unfinished.rows], unfinished.stops))
        if 0 < len(going_on) < len(unfinished.rows):
            cache.reorder_cache(on_device(going_on, ids.device))
            unfinished.rows = unfinished.rows[going_on]
        if len(unfinished.rows) == len(ids):
            return None
        source = np.searchsorted(unfinished.rows, np.arange(len(ids))).clip(max=len(unfinished.rows) - 1)
        return self._on_rows(given, unfinished.rows, source)

    def _packed(self, given: Arguments) -> ModelOutput | None:
        rows, cache, device = Rows.of(given), _cache_of(given), given["input_ids"].device
        assert rows is not None
        prompts = rows.unpadded(given["input_ids"])
        positions = rows.unpadded(given.get("position_ids", torch.arange(rows.real.shape[1])))
        if not np.array_equal(np.concatenate(positions), positions_of(list(map(len, prompts)))):
            return None
        firsts, source = _firsts(given)
        sharing = find_sharing(prompts := [prompts[row] for row in firsts])
        nearest = Rows(rows.real[firsts]).nearest.reshape(len(firsts), -1)[source].ravel()
        index = on_device(nearest if sharing is None else sharing.source[nearest], device)

        def padded(row: torch.Tensor) -> torch.Tensor:
            """[1, heads, tokens, size] -> [B, heads, T, size]"""
            return row[0].index_select(1, index.to(row.device)).unflatten(1, rows.real.shape).transpose(0, 1)

        def update(keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object) -> object:
            cache.update(padded(keys), padded(values), *args, **kwargs)
            return keys, values

        vars(stand_in := deepcopy(cache))["update"] = update
        pack = Pack([Example({MAIN: TokenSequence(prompt)}) for prompt in prompts], sharing=sharing)
        states = self._runner.run(pack, {}, {_cache_name(given): stand_in, "use_cache": True}).computed
        kind = self._outputs["packed"]
        assert kind is not None
        return kind(last_hidden_state=padded(states[None, None])[:, 0], **{_cache_name(given): cache})

    def _distinct(self, given: Arguments) -> ModelOutput | None:
        firsts, source = _firsts(given)
        if len(firsts) == len(source):
            return None
        output = self._on_rows(given, firsts, source)
        _cache_of(given).reorder_cache(on_device(source, given["input_ids"].device))
        return output

    def _continued(self, beginning: Beginning, given: Arguments) -> ModelOutput | None:
        ids, size = given["input_ids"], len(beginning.ids)
        if ids.shape[1] <= size or not np.array_equal(ids[0, :size].cpu().numpy(), beginning.ids):
            return None
        if beginning.cache is None:
            start = {name: given[name][:, :size] for name in _BY_ROW if name in given}
            cache = deepcopy(_cache_of(given))
            beginning.states = self._call(given | start | {_cache_name(given): cache})["last_hidden_state"]
            beginning.cache = cache
        vars(_cache_of(given)).update(deepcopy(vars(beginning.cache)))
        rest = {name: given[name][:, size:] for name in ("input_ids", "position_ids") if name in given}
        output = self._call(given | rest)
        output["last_hidden_state"] = torch.cat([beginning.states, output["last_hidden_state"]], 1)  # type: ignore[list-item]
        return output

    def _on_rows(self, given: Arguments, rows: np.ndarray, source: np.ndarray) -> ModelOutput:
        """Computes `rows`. `source` says which of those stands for each row of the batch."""
        index = on_device(rows, given["input_ids"].device)
        chosen = {name: given[name][index] for name in _BY_ROW if len(given.get(name, ())) == len(source)}
        output = self._call(given | chosen)
        states = output["last_hidden_state"]
        output["last_hidden_state"] = states.index_select(0, on_device(source, states.device))
        return output

    @running()
    def _call(self, given: Arguments) -> ModelOutput:
        return self._stock(**given)

    def _is_exact(self, name: str, way: Way, given: Arguments, prompts: list[list[int]]) -> bool:
        if name not in self._outputs:
            device = given["input_ids"].device
            try:
                with evaluating(self._runner.model, device), checked_indices(device):
                    output, wanted = self._two_steps(self._call, given, prompts)
                    self._outputs[name] = type(output)
                    got = self._two_steps(way, given, prompts)[1]
                error = ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()
                exact = set(output) == {"last_hidden_state", _cache_name(given)} and error <= self._report.tolerance  # type: ignore[union-attr]
            except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError):
                exact = False
            self._outputs[name] = type(output) if exact else None
        return self._outputs[name] is not None

    def _two_steps(self, way: Way, given: Arguments, prompts: list[list[int]]) -> tuple[ModelOutput, torch.Tensor]:
        """A call like `given`, on these prompts: its output, and the last states of that step and of the next."""
        device, width = given["input_ids"].device, max(map(len, prompts))
        ids = torch.tensor([[*[prompt[0]] * (width - len(prompt)), *prompt, prompt[1]] for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * (len(prompt) + 1) for prompt in prompts])
        by_row = {"input_ids": ids, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        given = given | {_cache_name(given): deepcopy(_cache_of(given))}

        def step(part: slice) -> Arguments:
            tensors = {name: tensor[:, part] for name, tensor in by_row.items() if name in given}
            tensors["attention_mask"] = mask[:, : part.stop]
            return given | {name: tensor.to(device) for name, tensor in tensors.items()}

        first = way(step(slice(width)))
        assert first is not None
        outputs = first, self._call(step(slice(width, width + 1)))
        return first, torch.cat([output["last_hidden_state"][:, -1].float() for output in outputs])


def stops_of(config: GenerationConfig, defaults: GenerationConfig) -> list[int]:
    """The tokens that finish a row, if each row is one text and each call after the first adds a sampled token."""
    if any((one.num_beams or 1) > 1 or one.prefill_chunk_size for one in (config, defaults)):
        return []
    return ends_of(config)


def ends_of(config: GenerationConfig) -> list[int]:
    return [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())


def _is_first_step(given: Arguments) -> bool:
    """Of a call with a cache: it is empty, of the usual kind, and nothing is learned through it."""
    cache = _cache_of(given)
    if type(cache) is not DynamicCache or cache.offloading or torch.is_grad_enabled():
        return False
    held = (value for layer in cache.layers for value in vars(layer).values())
    states = (state for value in held for state in (value.values() if isinstance(value, dict) else [value]))
    return not any(isinstance(state, torch.Tensor) and state.ndim for state in states)


def _is_plain(given: Arguments) -> bool:
    """Rows of tokens go in, and nothing but their last hidden states has to come out."""
    others = {name: value for name, value in given.items() if name not in (*_BY_ROW, *CACHES)}
    if not all(isinstance(value, bool | int) for value in others.values()) or not others.get("return_dict", True):
        return False
    if any(value for name, value in others.items() if name.startswith("output_")) or "is_causal" in others:
        return False
    return "position_ids" not in given or given["position_ids"].ndim == 2


def _firsts(given: Arguments) -> tuple[np.ndarray, np.ndarray]:
    """A row for each distinct prompt, and for every row which of those it equals."""
    columns = torch.broadcast_tensors(*(given[name].long() for name in _BY_ROW if name in given))
    _, firsts, source = np.unique(torch.cat(columns, 1).cpu().numpy(), axis=0, return_index=True, return_inverse=True)
    return firsts, source


def _cache_name(given: Arguments) -> str:
    return next(name for name in CACHES if name in given)


def _cache_of(given: Arguments) -> DynamicCache:
    return given[_cache_name(given)]
