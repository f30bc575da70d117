"""A text from each prompt, as the model's `generate` gives it for that prompt alone, and its scores.

Prompts of like length share a padded batch, and what they have in common is computed once. Batches follow from the
prompts and the memory, not from the batch size or the ranks. Padding and sharing change the rounding, so a text in
which two tokens were nearly tied is generated again, alone.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import nn
from transformers import EvalPrediction, GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from hf_pack.core.example import DECODER, IGNORE, MAIN, Example, TokenSequence, pad_rows
from hf_pack.core.hooks import is_hooked
from hf_pack.core.machine import gather
from hf_pack.core.modes import is_running, running, without_cudnn_attention
from hf_pack.core.options import PackingOptions
from hf_pack.core.pack import Carried
from hf_pack.core.patches import Forward, Patch, override, patched
from hf_pack.core.pictures import Picture, Pixels, joined
from hf_pack.core.progress import progress
from hf_pack.core.rows import CACHES
from hf_pack.core.traits import Traits
from hf_pack.data.causal import stop_ids
from hf_pack.data.overlong import Overlong
from hf_pack.data.source import Corpus
from hf_pack.model.decoding import Decoder, ends_of, stops_of
from hf_pack.model.features import features_of
from hf_pack.model.inputs import Layout
from hf_pack.model.inspection import evaluating, read_traits, text_config, unwrap
from hf_pack.model.parallel import Parallel
from hf_pack.model.runner import runners_in
from hf_pack.planning.prefixes import common_length
from hf_pack.training.measuring import is_out_of_memory, release_memory

if TYPE_CHECKING:
    from evaluate import EvaluationModule
    from transformers import PreTrainedTokenizerBase

NEW_TOKENS = 256
SHORTEST_BEGINNING = 8
MOST_PROMPTS = {"cpu": 16, "other": 64}
_SEE_PADDING = ("no_repeat_ngram_size", "min_length", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias")
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50, "min_p": None, "typical_p": 1.0}
EXACT_MATCH = "exact_match"

Settings: TypeAlias = "GenerationConfig | str | None"  # or the name of a saved one
ModuleMetric = tuple["EvaluationModule", dict[str, Any]]  # with the options for its `compute`


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    answer: np.ndarray | None
    shown: TokenSequence | None = None  # the same tokens, if the model needs pictures or token types beside them

    @classmethod
    def of(cls, sequence: TokenSequence, length: int, answer: np.ndarray | None) -> "Prompt":
        start = sequence.take(slice(length))
        return cls(start.input_ids, answer, None if start.marks is None else start)

    @property
    def pictures(self) -> Sequence[Picture]:
        return () if self.shown is None else self.shown.pictures

    @property
    def inputs(self) -> np.ndarray:
        return self.ids if self.shown is None else self.shown.inputs


@dataclass(frozen=True)
class Prompts:
    rows: list[Prompt]
    stops: list[int]  # the tokens that the data ends its answers with

    @classmethod
    def of(cls, corpus: Corpus, traits: Traits, overlong: Overlong, continues: slice | None = None) -> "Prompts":
        """`continues` is the part of a running text that is its prompt. Without it, such a text is refused."""
        if not (traits.causal or traits.has_decoder):
            raise ValueError(
                f"predict_with_generate needs a model that generates, not one for {traits.task}. Turn it off."
            )
        if traits.has_decoder:
            rows = [_source(row, overlong) for row in corpus]
        elif continues and corpus.spec.running_text and not corpus.spec.labelled:
            eos = getattr(corpus.spec.tokenizer, "eos_token_id", None)
            rows = [_opening(row.sequences[MAIN], eos, continues.stop) for row in corpus]
        else:
            rows = list(map(_before_the_last_answer, corpus))
        if traits.causal and traits.context and (long := sum(len(row.ids) >= traits.context for row in rows)):
            if (
                overlong.chosen
                or overlong.policy == "error"
                or any(row.shown for row in rows if len(row.ids) >= traits.context)
            ):
                raise ValueError(
                    f"{long:,} prompts fill the model's context of {traits.context:,} tokens, so nothing can be "
                    "generated from them. Shorten them, or set overlong='truncate' to generate from their ends."
                )
            end = slice(-(traits.context // 2), None)
            rows = [row if len(row.ids) < traits.context else Prompt(row.ids[end], row.answer) for row in rows]
        return cls(rows, list(stop_ids(corpus.spec).values()) if corpus.spec.raw and traits.causal else [])


def _source(example: Example, overlong: Overlong) -> Prompt:
    source = (example if overlong.chosen or example.pictures else overlong.truncated(example)).sequences[MAIN]
    answer = example.sequences.get(DECODER)
    return Prompt.of(source, len(source), None if answer is None else answer.input_ids[answer.input_ids != IGNORE])


def _opening(text: TokenSequence, eos: int | None, most: int | None) -> Prompt:
    ids = text.input_ids[:-1] if text.input_ids[-1] == eos else text.input_ids
    length = len(ids) if most is None else min(len(ids), text.shortest + most)
    return Prompt.of(text, length, ids[length:] if length < len(ids) else None)


def _before_the_last_answer(example: Example) -> Prompt:
    """Of a pair, the chosen side; of a chat's separate turns, the last."""
    names = list(example.sequences)
    sequence = example.sequences[names[-1 if example.has_turns else 0]]
    labels = sequence.target_labels
    if not len(targets := np.flatnonzero(labels != IGNORE)):
        return Prompt.of(sequence, len(sequence), None)
    start = int(np.flatnonzero(labels[: targets[-1]] == IGNORE)[-1]) + 1
    if start == 1 and np.asarray(sequence.labels)[0] != IGNORE:
        raise ValueError(
            f"Example {example.index} is running text, so predict_with_generate finds no prompt in it. Evaluate on "
            "prompts with their answers, or on tokens whose labels are -100 on the prompt."
        )
    return Prompt.of(sequence, start, labels[start : targets[-1] + 1])


def settings_for(
    model: nn.Module, options: PackingOptions, given: Settings, keywords: Mapping[str, object], stops: list[int]
) -> GenerationConfig:
    """The model's own, but greedy; then `given`, a config; then the options; then the call's `keywords`."""
    config = copy.deepcopy(unwrap(model).generation_config)
    config.update(do_sample=False, **_SAMPLING)
    config.max_length = config.max_length if read_traits(model).has_decoder else None  # else it is the context
    given = GenerationConfig.from_pretrained(given) if isinstance(given, str) else given
    chosen = {
        "max_new_tokens": options.generation_max_new_tokens,
        "max_length": options.generation_max_length,
        "num_beams": options.generation_num_beams,
    }
    for layer in (given.to_diff_dict() if given else {}, chosen, keywords):
        layer = {name: value for name, value in layer.items() if value is not None}
        if unknown := config.update(**({"max_new_tokens": None} if "max_length" in layer else {}) | layer):
            raise ValueError(f"{next(iter(unknown))!r} is no setting of GenerationConfig. Remove it.")
    if (config.num_return_sequences or 1) > 1:
        raise ValueError("num_return_sequences must be 1: each prompt has one text that is scored.")
    config.eos_token_id = list(dict.fromkeys([*ends_of(config), *stops])) or None
    config.pad_token_id = next(iter(config.eos_token_id or [0])) if config.pad_token_id is None else config.pad_token_id
    config.update(use_cache=True, return_dict_in_generate=False)
    config.update(prompt_lookup_num_tokens=None, assistant_early_exit=None)  # same text, and they take no batch
    return config


class _Leads(LogitsProcessor):
    """By how much each step's best token leads, relative to its score."""

    def __init__(self) -> None:
        self.steps: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        best, second = scores.topk(2).values.unbind(1)
        self.steps.append((best - second) / best.abs().clamp(min=1.0))
        return scores


@dataclass
class Generation:
    """Of a verified model."""

    model: PreTrainedModel
    prompts: Prompts
    config: GenerationConfig
    tokenizer: "PreTrainedTokenizerBase | None"
    device: torch.device
    free_bytes: int
    most_prompts: int | None
    seed: int
    _options: dict[str, bool] = field(default_factory=dict, init=False)  # of `generate`
    _checked: bool = field(default=False, init=False)
    _held: dict[Any, dict[bytes, Any]] = field(default_factory=dict, init=False)  # features, until their last batch

    def __post_init__(self) -> None:
        self._traits = read_traits(self.model)
        (runner,) = runners_in(self.model)
        assert runner.last is not None
        self._tolerance = runner.last.tolerance
        self._parallel = Parallel.of(self.model)
        # A sharded rank calls the model for as long as any other, and a tower whenever any other does.
        rooms = {self._new_tokens(at) for at in range(len(self.prompts.rows))}
        self._divides = self._parallel.can_retry or (len(rooms) < 2 and not any(row.shown for row in self.prompts.rows))
        plain = runner.last.strategy.layout is Layout.FLAT and "mixers" not in runner.last.kernel
        counts_padding = [name for name in _SEE_PADDING if self._traits.causal or "encoder" in name]
        alone = any(getattr(self.config, name, None) for name in (*counts_padding, "do_sample", "stop_strings"))
        # In half precision most long texts hold a near tie, and one at a time would leave a GPU all but idle.
        self._repeats = self.device.type == "cpu" or self._tolerance < 1e-3
        hides_ties = (self.config.num_beams or 1) > 1 and self._repeats and self._tolerance >= 1e-3
        self._keeps_features = runner.last.sees and (self.config.num_beams or 1) == 1
        alone |= any(row.pictures for row in self.prompts.rows) and not self._keeps_features
        self._pads = plain and not (alone or hides_ties or self._counts_positions())
        self._sharing: list[Patch] = []
        self._beginning = _common_beginning([row.ids for row in self.prompts.rows])
        rounds_as_alone = self.config.do_sample or hides_ties or (self.most_prompts == 1 and not self._repeats)
        if self._traits.causal and not (rounds_as_alone or is_hooked(runner.model)):
            backbone = unwrap(runner.model).base_model
            self._sharing = [override(backbone, self._step, Decoder(runner, backbone.forward, self._beginning))]

    def texts(self, quiet: bool) -> list[np.ndarray]:
        """The new tokens for each prompt, in order, on every rank. An encoder-decoder's begin with its start token."""
        batches = list(self._batches())
        results, failure = dict[int, np.ndarray](), None
        if not self._repeats and not all(map(self._is_alone, batches)):
            warnings.warn(
                "hf_pack: in half precision, rounding can settle a near tie between two tokens otherwise in a batch "
                "than alone. generation_batch_limit=1 generates from each prompt alone.",
                stacklevel=2,
            )
        mine = self._parallel.share_of(batches) if self._divides else batches
        with (
            evaluating(self.model, self.device),
            self._parallel.generating() as self._options,
            progress("Generating", sum(map(len, mine)), "text", quiet) as bar,
        ):
            try:
                last = {one.key: batch for batch in mine for at in batch for one in self.prompts.rows[at].pictures}
                for batch in mine:
                    results |= zip(batch, self._within_memory(batch), strict=True)
                    for held in self._held.values():
                        for key in [key for key in held if last[key] is batch]:
                            del held[key]
                    bar.update(len(batch))
                while self._divides and self._parallel.agree(
                    any, False
                ):  # sharded ranks that are at work need this one
                    self._generate_now(batches[-1][-1:], False)
            except torch.OutOfMemoryError as error:
                failure = str(error)
        outcomes = gather((results, failure))
        if failures := [failure for _, failure in outcomes if failure]:
            raise torch.OutOfMemoryError(failures[0])
        results = {at: ids for share, _ in outcomes for at, ids in share.items()}
        if unended := sum(ids[-1] not in (self.config.eos_token_id or ()) for ids in results.values()):
            message = f"{unended:,} of {len(results):,} generated texts reached their limit and did not stop"
            warnings.warn(f"hf_pack: {message}. If they are cut short, raise generation_max_new_tokens.", stacklevel=2)
        return [results[at] for at in range(len(results))]

    def _counts_positions(self) -> bool:
        """Whether padding could change the rotary frequencies, or Llama 4's temperature."""
        config, rows = text_config(unwrap(self.model)), self.prompts.rows
        if self._traits.rescales_above or not getattr(config, "attn_temperature_tuning", False):
            return bool(self._traits.rescales_above)
        return any(len(row.ids) + self._new_tokens(at) >= config.floor_scale for at, row in enumerate(rows))

    def _new_tokens(self, at: int) -> int:
        config, used = self.config, len(self.prompts.rows[at].ids) if self._traits.causal else 1
        most = config.max_new_tokens or (config.max_length - used if config.max_length else NEW_TOKENS)
        if most < 1:
            raise ValueError(
                f"Example {at} has a prompt of {used:,} tokens, so a generation_max_length of {config.max_length} "
                "leaves no room for a text. Set generation_max_new_tokens instead."
            )
        return min(most, self._traits.context - used) if self._traits.context else most

    def _batches(self) -> Iterator[list[int]]:
        rows = self.prompts.rows
        tokens = min(gather(self.free_bytes)) // self._token_bytes() // (self.config.num_beams or 1)
        most = self.most_prompts or MOST_PROMPTS.get(self.device.type, MOST_PROMPTS["other"])
        tokens = 2 ** int(np.log2(max(tokens, 1)))  # so that a little more or less free memory changes nothing
        sizes = [int(2 ** (np.ceil(2 * np.log2(len(row.ids))) / 2)) for row in rows]  # lengths, rounded up
        order = sorted(
            range(len(rows)),
            key=lambda at: (self._new_tokens(at), -sizes[at], rows[at].inputs.tobytes()),
        )
        for new, group in groupby(order, self._new_tokens):
            waiting = list(group)
            while waiting:
                count = max(1, min(most if self._pads else 1, tokens // (sizes[waiting[0]] + new)))
                yield sorted(waiting[:count], key=lambda at: -len(rows[at].ids))
                waiting = waiting[count:]

    def _token_bytes(self) -> int:
        """Generously: its keys and values in every layer, twice for their growth, and one layer's work."""
        config, width = text_config(unwrap(self.model)), self._traits.hidden_size or 1024
        heads = getattr(config, "num_attention_heads", None) or 1
        usual = getattr(config, "__dict__", {})  # a config whose layers differ in these refuses to be asked
        keys = (usual.get("num_key_value_heads") or heads) * (usual.get("head_dim") or width // heads)
        layers, size = getattr(config, "num_hidden_layers", 32), next(self.model.parameters()).element_size()
        return (3 * layers * keys + 24 * width) * max(size, 2)

    def _within_memory(self, batch: list[int]) -> list[np.ndarray]:
        try:
            return self._as_alone(batch)
        except RuntimeError as error:
            if not is_out_of_memory(error) or not self._parallel.can_retry:
                raise
        release_memory()
        if len(batch) == 1:
            raise torch.OutOfMemoryError(
                f"Generating from example {batch[0]} does not fit in memory. Lower generation_max_new_tokens."
            )
        return self._within_memory(batch[: len(batch) // 2]) + self._within_memory(batch[len(batch) // 2 :])

    def _as_alone(self, batch: list[int]) -> list[np.ndarray]:
        if self._is_alone(batch):
            return self._generate(batch)[0]
        if len(batch) > 1 and not self._pads:
            return [text for at in batch for text in self._as_alone([at])]
        with patched(self._sharing):
            texts, close = self._generate(batch, finds_ties=True)
        if not self._repeats:
            return texts
        if len(batch) > 1 and not self._checked and not close[-1]:  # on the prompt with the most padding
            self._checked = True
            self._pads = np.array_equal(texts[-1], self._generate(batch[-1:])[0][0])
            if not self._pads:
                warnings.warn("hf_pack: padding changes this model's texts, so each is generated alone.", stacklevel=2)
        rows = zip(batch, texts, close, strict=True)
        wrong = len(batch) > 1 and not self._pads
        return [self._generate([at])[0][0] if tied or wrong else text for at, text, tied in rows]

    def _is_alone(self, batch: list[int]) -> bool:
        return len(batch) == 1 and (self._beginning is None or not self._sharing)

    def _step(self, forward: Forward, decoder: Decoder, /, *args: Any, **kwargs: Any) -> Any:
        """The backbone's forward."""
        given = {name: value for name, value in kwargs.items() if value is not None}
        given |= dict(zip(["input_ids"], args, strict=False))
        decodes = len(args) <= 1 and not is_running() and not given.keys().isdisjoint(CACHES)
        output = decoder.step(given, partial(stops_of, self.config, self.config)) if decodes else None
        with running():
            return forward(*args, **kwargs) if output is None else output

    def _pictures(self, rows: list[Prompt]) -> tuple[Pixels, list[Patch]]:
        """What `generate` needs beside the ids. Beams copy the tower's output in a way that needs its own form."""
        if (sight := self._traits.sight) is None or not any(row.shown for row in rows):
            return {}, []
        sequences = [row.shown or TokenSequence(row.ids) for row in rows]
        given, patches, pictures = Pixels(), list[Patch](), [picture for row in rows for picture in row.pictures]
        if pictures and self._keeps_features:
            kept = Carried([{picture.key for picture in pictures}] * 2, self._held)
            given, patches = features_of(unwrap(self.model), sight, sequences, self.device, carried=kept).shown(
                sequences
            )
        elif pictures:
            given = joined(picture.pixels() for picture in pictures)
        if sight.types and any(one.token_type_ids is not None for one in sequences):
            types = pad_rows(
                [one.types_or(sight.text_type) for one in sequences], sight.text_type, left=self._traits.causal
            )
            given = given | {sight.types: torch.from_numpy(types)}
        return {name: values.to(self.device) for name, values in given.items()}, patches

    def _generate(self, batch: list[int], finds_ties: bool = False) -> tuple[list[np.ndarray], list[bool]]:
        """The texts, and whether each held a near tie."""
        if not self._divides:
            return self._parallel.agree(itemgetter(0), self._generate_now(batch, finds_ties))
        self._parallel.agree(any, True)
        return self._generate_now(batch, finds_ties)

    @without_cudnn_attention()
    def _generate_now(self, batch: list[int], finds_ties: bool) -> tuple[list[np.ndarray], list[bool]]:
        rows, causal = [self.prompts.rows[at].ids for at in batch], self._traits.causal
        # Padding repeats a token of the prompt, so that a repetition penalty finds nothing new in it.
        words = (
            rows
            if self._traits.sight is None
            else [np.r_[row[row != self._traits.sight.token], row[-1]] for row in rows]
        )
        ids = pad_rows(rows, [row[0] if causal else row[-1] for row in words], left=causal)
        mask = pad_rows([np.ones_like(row) for row in rows], 0, left=causal)
        config, leads = copy.deepcopy(self.config), _Leads()
        config.update(max_new_tokens=int(self._new_tokens(batch[0])), max_length=None)
        if config.do_sample:
            torch.manual_seed(self.seed + batch[0])
        pictures, seeing = self._pictures([self.prompts.rows[at] for at in batch])
        with patched(seeing):
            output = self.model.generate(
                input_ids=torch.from_numpy(ids).to(self.device),
                attention_mask=torch.from_numpy(mask).to(self.device),
                generation_config=config,
                logits_processor=LogitsProcessorList([leads] if finds_ties and (config.num_beams or 1) == 1 else []),
                **{"tokenizer": self.tokenizer} if config.stop_strings else {},
                **pictures,
                **self._options,
            )
        new = output[:, ids.shape[1] if causal else 1 :].cpu().numpy()
        ends = [int(at.argmax()) + 1 if at.any() else len(at) for at in np.isin(new, config.eos_token_id or [])]
        least = torch.stack(leads.steps, 1).cpu().numpy() if leads.steps else np.full(new.shape, np.inf)
        close = [bool((row[:end] < 2 * self._tolerance).any()) for row, end in zip(least, ends, strict=True)]
        starts = output[:, : 0 if causal else 1].cpu().numpy()
        texts = [np.r_[start, row[:end]] for start, row, end in zip(starts, new, ends, strict=True)]
        return texts, close


def _common_beginning(prompts: list[np.ndarray]) -> np.ndarray | None:
    """None unless it is a fair part of them."""
    size = min(min(common_length(prompts[0], prompt), len(prompt) - 1) for prompt in prompts) if prompts[1:] else 0
    return prompts[0][:size] if size >= SHORTEST_BEGINNING and 4 * size >= np.mean(list(map(len, prompts))) else None


def reads_text(module: "EvaluationModule", side: str = "predictions") -> bool:
    """Whether it takes one string for each example, as ROUGE and BLEU do."""
    features = getattr(module, "features", None) or []
    alternatives = features if isinstance(features, list) else [features]
    return any(getattr(columns.get(side), "dtype", None) == "string" for columns in alternatives)


@dataclass
class Texts:
    """Generated texts beside their references: as strings, as metrics, and as arrays for `compute_metrics`."""

    prompts: list[Prompt]
    generated: list[np.ndarray]
    config: GenerationConfig
    tokenizer: "PreTrainedTokenizerBase | None"
    has_decoder: bool

    def text(self, at: int) -> str:
        return self._decoded(self.generated[at][self.has_decoder :])

    def has_stopped(self, at: int) -> bool:
        return self.generated[at][-1] in (self.config.eos_token_id or ())

    def reference(self, at: int) -> str | None:
        return None if (answer := self.prompts[at].answer) is None else self._decoded(answer)

    def metrics(self, modules: Sequence[ModuleMetric]) -> dict[str, float]:
        answers = {at: answer for at in range(len(self.prompts)) if (answer := self.reference(at)) is not None}
        if not answers:
            return {}
        texts, references = [self.text(at).strip() for at in answers], list(map(str.strip, answers.values()))
        values = {EXACT_MATCH: float(np.mean([text == wanted for text, wanted in zip(texts, references, strict=True)]))}
        values["generated_tokens"] = float(np.mean([len(ids) - self.has_decoder for ids in self.generated]))
        for module, options in modules:
            given = references if reads_text(module, "references") else [[reference] for reference in references]
            scores = module.compute(predictions=texts, references=given, **options) or {}
            values |= {f"{module.name}_{name}" if name == "score" else name: value for name, value in scores.items()}
        return values

    def prediction(self, with_inputs: bool) -> EvalPrediction:
        """Padded as by `Seq2SeqTrainer`: texts with the pad token, and labels with -100."""
        answers = [() if prompt.answer is None else prompt.answer for prompt in self.prompts]
        labelled = any(prompt.answer is not None for prompt in self.prompts)
        return EvalPrediction(
            pad_rows(self.generated, self.config.pad_token_id),
            pad_rows(answers, IGNORE) if labelled else None,
            pad_rows([prompt.ids for prompt in self.prompts], IGNORE) if with_inputs else None,
        )

    def _decoded(self, ids: np.ndarray) -> str:
        """Without the stop token. Without a tokenizer, the ids stand for the text."""
        kept = ids[: len(ids) - bool(len(ids) and ids[-1] in (self.config.eos_token_id or ()))].tolist()
        if self.tokenizer is None:
            return " ".join(map(str, kept))
        return self.tokenizer.decode(kept, skip_special_tokens=True)
