"""Earlier work is never written over, left beside new work or uploaded: it moves to `_earlier/1`, `_earlier/2`, ...

Nothing moves until the new files are complete, and only files with names that a run writes.
"""

import filecmp
import json
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from tqdm.auto import tqdm
from transformers.utils import hf_api

from hf_pack.core.patches import Patch, patched
from hf_pack.model.adapters import adapter_config
from hf_pack.model.loading import BASE_OPTIONS, LOADED_FROM, base_names
from hf_pack.trainer.model_files import CARD, is_generated
from hf_pack.trainer.record import RECORD
from hf_pack.training import checkpoints
from hf_pack.training.checkpoints import STAGING

EARLIER, MERGED = "_earlier", "merged"
RUN_CONFIG, RESUMED_CONFIG = "resolved_config.yaml", "resolved_config.resumed.yaml"
_ADAPTER = ("adapter_config.json", BASE_OPTIONS, "adapter_model.*")
_MODEL = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*")
_BESIDE = ("generation_config.json", "training_args.bin", RECORD)
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece*.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates", "*processor_config.json"),
)
_RESULTS = ("estimator.json", "trainer_state.json", "all_results.json", "train_results.json", "eval_results.json")
_OF_A_RUN = (RUN_CONFIG, RESUMED_CONFIG, "earlier_model", "earlier_adapter", ".unfinished")  # the last: release 0.2.0
_NOT_UPLOADED = (
    *(f"*{RUN_CONFIG}", f"*{RESUMED_CONFIG}", f"*/{EARLIER}/*", f"*/{STAGING}/*", "earlier_*/*", ".unfinished/*"),
    *(f"*.{kind}" for kind in ("csv", "tsv", "jsonl", "ndjson", "parquet")),  # data, and predictions that hold it
)


@dataclass
class Outputs:
    """What one call of `train()` has written, and the saves after it. Anything else is earlier work."""

    untouched: Path | None = None  # the run's folder, until a run that does not continue the one there first writes
    origins: Collection[Path] = ()  # what the model was loaded from, which the command needs again to resume
    bases: Collection[Path] = ()  # of an adapter, which needs them for good
    config: str | None = None  # the run's resolved config, which waits until the earlier one has moved
    _began: float = field(default_factory=time.time)
    _written: set[Path] = field(default_factory=set)
    _in_progress: set[Path] = field(default_factory=set)  # saves made while training, which the next one replaces
    _cards: dict[Path, bytes] = field(default_factory=dict)

    def before_checkpoint(self, staged: Path, folder: Path) -> None:
        self._begin(folder := folder.resolve(), staged)
        if (checkpoint := folder / staged.name).exists() and checkpoint not in self._written:
            set_aside(folder, [checkpoint])

    def after_checkpoint(self, checkpoint: Path) -> None:
        """On every rank."""
        self.untouched = None
        self._written.add(checkpoint.resolve())

    def before_push(self, checkpoint: Path, folder: Path) -> None:
        """The stock Trainer is about to copy the checkpoint's model into `folder`."""
        if (folder := folder.resolve()) not in self._in_progress:
            set_aside(folder, self._save_in(folder, checkpoint))
        self._written.add(folder)
        self._in_progress.add(folder)

    def put_in_place(self, staged: Path, folder: Path, training: bool) -> None:
        """Moves the files of a complete save into `folder`."""
        self._begin(folder := folder.resolve(), staged)
        card = folder / CARD
        again = folder in self._written and self._replaces(staged, folder)
        edited = again and card.is_file() and card.read_bytes() != self._cards.get(folder, card.read_bytes())
        if edited or (card.exists() and not is_generated(card)):
            (staged / CARD).unlink(missing_ok=True)
        elif (staged / CARD).exists():
            self._cards[folder] = (staged / CARD).read_bytes()
        if folder in self.bases:
            (staged / "generation_config.json").unlink(missing_ok=True)
        new = list(dict.fromkeys([*weights_in(staged), *staged.iterdir()]))[::-1]  # the weights last
        if not again:
            others = [old for path in new if (old := folder / path.name).exists() and not _same(path, old)]
            set_aside(folder, [*others, *self._save_in(folder, staged)])
        for path in new:
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
        self._written.add(folder)
        self._in_progress = self._in_progress | {folder} if training else self._in_progress - {folder}

    def earlier_subfolders(self, folder: Path) -> list[str]:
        """Those into which another run has saved a model."""
        cards = [card for card in _matching(folder.resolve(), [f"*/{CARD}"]) if weights_in(card.parent)]
        return [card.parent.name for card in cards if card.parent not in self._written and is_generated(card)]

    def _replaces(self, staged: Path, folder: Path) -> bool:
        new = weights_in(staged)
        if [path.name for path in new] != [path.name for path in weights_in(folder)]:
            return False
        return folder in self._in_progress or all(_same(path, folder / path.name) for path in new)

    def _begin(self, folder: Path, staged: Path) -> None:
        if (run := self.untouched) is None or folder not in (run, run / MERGED):
            return
        self.untouched = None
        if holds_a_run(run):
            save = [] if run in self.origins else self._save_in(run, staged)
            older = [path for path in checkpoints.by_age(run) if path not in self.origins]
            set_aside(run, [*_matching(run, _OF_A_RUN), *older, *self._stale_merge(run), *save])
        if self.config is not None:
            (run / RUN_CONFIG).write_text(self.config, encoding="utf-8")

    def _save_in(self, folder: Path, new: Path) -> list[Path]:
        """The files of the save that `new` takes the place of. The weights come last: they are how it is found."""
        if folder in self.bases:  # an adapter may stand beside its own base
            return _matching(folder, _ADAPTER)
        if not weights_in(folder):
            return self._stale_merge(folder)
        # A script may have written its tokenizer and its results for the new run already.
        tokenizer = _matching(folder, _TOKENIZER if (new / "tokenizer_config.json").exists() else ())
        config = [path for path in _matching(folder, ["config.json"]) if b'"model_type"' in path.read_bytes()]
        results = [path for path in _matching(folder, _RESULTS) if path.stat().st_mtime < self._began]
        card = [path for path in _matching(folder, [CARD]) if is_generated(path)]
        model = _matching(folder, (*_BESIDE, *_ADAPTER, *_MODEL))
        return [*self._stale_merge(folder), *card, *results, *tokenizer, *config, *model]

    def _stale_merge(self, folder: Path) -> list[Path]:
        merged = folder / MERGED
        return [merged] if weights_in(merged) and merged not in {*self._written, *self.origins} else []


def outputs_of(model: nn.Module) -> Outputs:
    names = base_names(model)
    origins = {Path(name).resolve() for name in (*names, vars(model).get(LOADED_FROM)) if name}
    return Outputs(origins=origins, bases={Path(name).resolve() for name in names} if adapter_config(model) else ())


def set_aside_run(folder: Path, model: nn.Module) -> None:
    """For another trainer, which is about to train `model` into that folder and would write over what is there."""
    Outputs(folder := folder.resolve(), bases=outputs_of(model).bases)._begin(folder, folder)


def weights_in(folder: Path) -> list[Path]:
    return _matching(folder, (_ADAPTER[-1], *_MODEL))


def holds_a_run(folder: Path) -> bool:
    return bool(weights_in(folder) or weights_in(folder / MERGED) or checkpoints.by_age(folder))


def set_aside(folder: Path, paths: Iterable[Path]) -> None:
    if not (paths := list(dict.fromkeys(list(paths)[::-1]))[::-1]):
        return
    taken = [int(path.name) for path in _matching(folder / EARLIER, ["*"]) if path.name.isdigit()]
    aside = folder / EARLIER / str(1 + max(taken, default=0))
    aside.mkdir(parents=True)
    for path in paths:
        path.rename(aside / path.name)
    moved = {path: aside / path.name for path in paths} | ({folder: aside} if _matching(aside, _MODEL) else {})
    beside = _matching(folder, ["*/adapter_config.json", "*/*/adapter_config.json"])
    for config in {*(folder / EARLIER).rglob("adapter_config.json"), *beside}:
        _follow_base(config, moved)
    tqdm.write(f"hf_pack: what {folder if paths[1:] else paths[0]} held before is now in {aside}.")


@contextmanager
def public_uploads(token: str | None, earlier_models: Callable[[], list[str]]) -> Iterator[None]:
    """For the stock Trainer's pushes, which would take the token from the arguments and upload local paths."""
    upload = hf_api().upload_folder

    def upload_folder(**options: Any) -> object:
        ignored = [*(options.get("ignore_patterns") or ()), *_NOT_UPLOADED, *(f"{name}/*" for name in earlier_models())]
        return upload(**options | {"token": options.get("token") or token, "ignore_patterns": ignored})

    with patched([Patch(hf_api(), "upload_folder", upload_folder)]):
        yield


def _follow_base(config: Path, moved: dict[Path, Path]) -> None:
    """An adapter must not be loaded onto whatever takes its base model's place."""
    with suppress(ValueError):
        values = json.loads(config.read_bytes())
        if (base := values.get("base_model_name_or_path")) and (now := moved.get(Path(base).resolve())):
            config.write_text(json.dumps(values | {"base_model_name_or_path": str(now)}, indent=2))


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _same(one: Path, other: Path) -> bool:
    filecmp.clear_cache()
    return filecmp.cmp(one, other, shallow=False)
