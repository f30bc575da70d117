"""The reference of DPO and IPO: the model as training starts, or another that the user passes.

Datasets that have a size are scored once, before the first step. Any other pair is scored just before it is needed.
"""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import nn
from tqdm.auto import tqdm

from hf_pack.core.example import Example
from hf_pack.core.machine import gather
from hf_pack.data.source import Corpus, Source
from hf_pack.model.inspection import local_part, read_traits
from hf_pack.model.parallel import Parallel
from hf_pack.model.runner import runners_in
from hf_pack.model.states import States
from hf_pack.objectives.objective import Objective, Run

SAMPLED = 1024  # numbers of each weight, for the digest


FILE, FORMAT_VERSION = "reference_scores.safetensors", 1
PAIRS_AT_A_TIME = 64
_MOVED = (
    "The reference gives other scores than the one of {}. To resume, {}, and not a later state of it: the checkpoint's "
    "weights are loaded for you."
)


def key_of(example: Example) -> int:
    """The same for all pairs that a model gives the same two numbers."""
    digest = hashlib.blake2b(digest_size=8)
    for side in example.up_to_last_target().sequences.values():
        digest.update(np.r_[len(side), side.inputs, side.target_labels].astype("<i8").tobytes())
    return int.from_bytes(digest.digest(), "little", signed=True)


class Scores:
    """The reference's c and r, by `key_of`. Until `fixed`, the reference is the model itself."""

    def __init__(self) -> None:
        self.fixed = False
        self.clear()

    def clear(self) -> None:
        self.keys, self.values = np.zeros(0, np.int64), np.zeros((0, 2), np.float32)  # sorted; these are kept
        self.passing: dict[int, np.ndarray] = {}  # of the examples at hand

    def keep(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.keys, firsts = np.unique(np.r_[self.keys, keys], return_index=True)
        self.values = np.concatenate([self.values, values])[firsts]

    def get(self, key: int) -> np.ndarray | None:
        at = int(np.searchsorted(self.keys, key))
        return self.values[at] if at < len(self.keys) and self.keys[at] == key else self.passing.get(key)


class LogProbabilities(Objective):
    """What is asked of the reference."""

    _built_in = True
    _kind = "pairs"

    def loss(self, states: States) -> dict[str, torch.Tensor]:
        chosen, rejected = states.sequence_log_probs().view(-1, 2).unbind(1)
        return {"loss": -chosen, "chosen": chosen, "rejected": rejected}


class InitialWeights:
    """Adapters wait in the host's memory. A whole model waits in a file without a name, unless it is needed `often`."""

    def __init__(self, model: nn.Module, folder: str, often: bool) -> None:
        Parallel.of(model).reshard()
        self.model, self._names = model, [name for name, weight in model.named_parameters() if weight.requires_grad]
        samples = (weight.flatten()[:: 1 + weight.numel() // SAMPLED].float().cpu() for weight in self._weights())
        self.digest = f"{zlib.crc32(b''.join(sample.numpy().tobytes() for sample in samples)):08x}"
        self._copies: list[torch.Tensor] | None = None
        if often or isinstance(model, PeftModel):
            self._copies = [weight.to("cpu", copy=True) for weight in self._weights()]
        else:
            os.makedirs(folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            torch.save(self._weights(), self._file)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the model has those weights, and the present ones wait in their place."""
        if (others := self._copies) is None:
            self._file.seek(0)
            others = torch.load(self._file, map_location="cpu", weights_only=True)
        swapped = 0
        try:
            for swapped in self._swaps(others, len(others)):  # noqa: B007
                pass
            yield
        finally:
            for _ in self._swaps(others, swapped):
                pass

    def _swaps(self, others: list[torch.Tensor], count: int) -> Iterator[int]:
        Parallel.of(self.model).reshard()
        torch.clear_autocast_cache()
        for at, weight in enumerate(self._weights()[:count]):
            present = weight.to("cpu", copy=True)
            weight.copy_(others[at])
            others[at] = present
            yield at + 1

    def _weights(self) -> list[torch.Tensor]:
        weights = dict(self.model.named_parameters())
        return [local_part(weights[name]).detach() for name in self._names]


class Reference:
    def __init__(self, given: nn.Module | None, autocast: Callable[[], AbstractContextManager[None]]) -> None:
        self.scores, self.given, self._autocast = Scores(), given, autocast
        self.scores.fixed = given is not None
        self._start: InitialWeights | None = None
        self._lost: str | None = None  # why no more pairs can be scored
        self._digest = ""  # of the weights that the scores are from

    def remember(self, model: nn.Module, folder: str, streams: bool, resuming: bool) -> None:
        """Before training moves the weights, or a checkpoint is loaded over them."""
        if self.given is None and not (resuming and self._start is not None and self._start.model is model):
            self._start = None  # one copy at a time
            self._start = InitialWeights(model, folder, streams)

    def begin(self, run: Run, others: Sequence[Source], checkpoint: str | None) -> None:
        """Scores what has a size. `others` are the evaluation data."""
        args, scores, first = run.args, self.scores, run.source.first
        scores.clear()
        self._lost, scores.fixed = None, True
        self._digest = gather(self._start.digest if self._start else "")[0]
        if checkpoint and not Path(checkpoint, FILE).is_file():
            raise ValueError(
                f"{checkpoint} is not from DPO or IPO, so this would not continue its run. Load it as the model, and "
                "train into another output_dir without resume_from_checkpoint."
            )
        if checkpoint:
            at_hand = self._digest
            self._load(Path(checkpoint, FILE))
            self._check(run, checkpoint, same_weights=at_hand == self._digest)
            if self._lost and (
                self.given is not None or not all(isinstance(source, Corpus) for source in (run.source, *others))
            ):
                raise ValueError(self._lost)
        corpora = [
            part for source in (run.source, *others) for part in source.parts.values() if isinstance(part, Corpus)
        ]
        ranks, step = args.world_size, PAIRS_AT_A_TIME * args.world_size
        starts = [(corpus, start) for corpus in corpora for start in range(0, len(corpus), step)]
        quiet = args.disable_tqdm or args.process_index > 0
        groups = (
            [corpus[at] for at in range(start + args.process_index, min(start + step, len(corpus)), ranks)]
            for corpus, start in tqdm(starts, "Scoring the reference", disable=quiet)
        )
        found = list(self._scored(run, chain([[first]], groups), moved=bool(checkpoint)))
        scores.keep(np.concatenate([keys for keys, _ in found]), np.concatenate([values for _, values in found]))

    def cover(self, run: Run, examples: Sequence[Example]) -> None:
        """Sees to it that these have scores. Every rank must call it."""
        if self.scores.fixed:
            self.scores.passing = {}
            ((keys, values),) = self._scored(run, [examples], moved=True, stays=True)
            self.scores.passing = dict(zip(keys.tolist(), values, strict=True))

    def save(self, checkpoint: Path) -> None:
        tensors: dict[str, np.ndarray] = {"keys": self.scores.keys, "log_probs": self.scores.values}
        save_file(tensors, checkpoint / FILE, {"version": str(FORMAT_VERSION), "start": self._digest})

    def _load(self, path: Path) -> None:
        with safe_open(path, "numpy") as file:
            if int(file.metadata()["version"]) > FORMAT_VERSION:
                raise ValueError(f"{path} was written by a newer hf_pack. Upgrade to resume from it.")
            self.scores.keep(file.get_tensor("keys"), file.get_tensor("log_probs"))
            self._digest = file.metadata().get("start", self._digest)

    def _check(self, run: Run, checkpoint: str, same_weights: bool) -> None:
        """On the first pair, whether the reference at hand is the one that the stored scores are from.

        That pair was scored alone, so other weights, such as adapters that start at zero in another way, have to give
        its very score. The same weights may round otherwise, as on another card.
        """
        first = gather(run.source.first)[0]
        if (stored := self.scores.get(key_of(first))) is None:
            return
        with self._model(run, moved=True) as model:
            (now,) = _log_probabilities(run, model, [first])
        tolerance = max(runner.last.tolerance for runner in runners_in(model) if runner.last) / 10
        if any(gather(not np.allclose(now, stored, rtol=max(tolerance * same_weights, 2e-5), atol=0))):
            fix = "pass the same ref_model" if self.given is not None else "load the model that the run started from"
            self._lost = _MOVED.format(checkpoint, fix)

    def _scored(
        self,
        run: Run,
        groups: Iterable[Sequence[Example]],
        moved: bool,
        stays: bool = False,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each group, the keys and scores of all ranks' examples that had none."""
        with ExitStack() as stack:
            model = None
            for examples in groups:
                keyed = {key_of(example): example for example in examples}
                new = {key: example for key, example in keyed.items() if self.scores.get(key) is None}
                pairs: list[tuple[int, tuple[float, float]]] = []
                if any(gather(bool(new))):
                    if self._lost:
                        raise ValueError(f"These pairs are new to the run. {self._lost}")
                    model = model or stack.enter_context(self._model(run, moved, stays))
                    mine = list(zip(new, _log_probabilities(run, model, list(new.values())), strict=True))
                    pairs = [pair for of_a_rank in gather(mine) for pair in of_a_rank]
                yield (
                    np.array([key for key, _ in pairs], np.int64),
                    np.array([scores for _, scores in pairs], np.float32).reshape(-1, 2),
                )

    @contextmanager
    def _model(self, run: Run, moved: bool, stays: bool = False) -> Iterator[nn.Module]:
        """A model that the user has passed is on the device only while it is needed, unless it `stays` for more."""
        if self.given is None:
            if moved and any(getattr(module, "merged_adapters", None) for module in run.model.modules()):
                raise ValueError("Merged adapters have changed the reference. Call model.unmerge_adapter() first.")
            with self._start.restored() if moved and self._start else ExitStack():
                yield run.model
            return
        given, home = self.given, next(self.given.parameters()).device
        _refuse_mismatch(given, run.model, run.source.overlong.limit)
        placed = (
            getattr(given, "hf_device_map", None) or getattr(given, "is_quantized", False) or Parallel.of(given).units
        )
        try:
            with self._autocast():
                yield given if placed else given.to(run.args.device)
        finally:
            if not (placed or (stays and not isinstance(run.source, Corpus))):
                given.to(home)


def _log_probabilities(run: Run, model: nn.Module, pairs: list[Example]) -> list[tuple[float, float]]:
    return [(scores["chosen"], scores["rejected"]) for scores in run.score(model, LogProbabilities(), pairs)]


def _refuse_mismatch(given: nn.Module, model: nn.Module, longest: int) -> None:
    theirs, ours = read_traits(given), read_traits(model)
    if not {weight for weight in model.parameters() if weight.requires_grad}.isdisjoint(given.parameters()):
        raise ValueError(
            "ref_model shares trained weights with the model. Leave it out: the model's start is the default."
        )
    if not theirs.causal or (theirs.vocab_size or 0) < (ours.vocab_size or 0):
        raise ValueError(
            f"ref_model must be a causal LM with the model's tokenizer, but it is for {theirs.task} and has "
            f"{theirs.vocab_size} tokens, against {ours.vocab_size}. Load it as you load the model."
        )
    if longest > (theirs.context or longest):
        raise ValueError(f"ref_model reads at most {theirs.context} tokens. Lower max_length to that.")
