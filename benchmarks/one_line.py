"""Scripts with and without `enable_packing(model)`: the stock Trainer's, and TRL's DPO and GRPO."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer

from benchmarks import workloads
from benchmarks.harness import OURS, Run, SetUp, contest_in_processes, quiet_folder
from benchmarks.rivals import PAIRS_PER_UPDATE, Contender, PairEpoch, Positions, timed
from benchmarks.workloads import DOLLY, Record, length, load_model, load_tokenizer, tokenise
from hf_pack import enable_packing, load_examples
from hf_pack.planning.prefixes import distinct_tokens

WITH_THE_LINE = f"{OURS}'s line in TRL"
OWN_TRAINER = f"{OURS}'s own trainer"
SCRIPT = SetUp("padded", 4)
ANSWERS, PROMPTS = 8, 2  # to a prompt, and to an update
ANSWER_TOKENS = 32  # a prompt has four times as many


def trainer_scripts(folder: Path, block: int = 128) -> dict[str, list[Run]]:
    examples = tokenise("dolly", folder / DOLLY.file)
    ids = [token for example in examples for token in example["input_ids"]]
    blocks = [dict.fromkeys(["input_ids", "labels"], ids[at : at + block]) for at in range(0, 8 * block, block)]
    scripts = {"Dolly": workloads.spread_sample(examples, 8), "Blocks without padding": blocks}
    results = {}
    for name, data in scripts.items():
        set_ups = [SetUp(OURS, SCRIPT.batch_size), SCRIPT]
        results[name] = contest_in_processes(set_ups, partial(TrainerScript, data))
    return results


class TrainerScript:
    def __init__(self, examples: list[Record], set_up: SetUp) -> None:
        model = load_model()
        self.examples = examples
        self.contender = Contender(SCRIPT, enable_packing(model) if set_up.is_ours else model, load_tokenizer())
        batch = examples[: SCRIPT.batch_size]
        warm_up = [{name: values[-16 - at :] for name, values in row.items()} for at, row in enumerate(batch)]
        with quiet_folder() as folder:
            self.contender.trainer(warm_up, folder).train()

    def __call__(self) -> Run:
        with quiet_folder() as folder:
            return timed(self.contender.trainer(self.examples, folder), self.examples)


def dpo(folder: Path) -> list[Run]:
    sample = workloads.spread_sample(workloads.tokenised_pairs(folder), PAIRS_PER_UPDATE)
    set_ups = [SetUp(WITH_THE_LINE, 1), SetUp(OWN_TRAINER, 1), SetUp("TRL", 2), SetUp("TRL", 1)]
    return contest_in_processes(set_ups, partial(_dpo_on_cpu, sample))


def _dpo_on_cpu(sample: list[Record], set_up: SetUp) -> Callable[[], Run]:
    updates = DpoUpdates.on_cpu([row["pair"] for row in sample], set_up)
    return PairEpoch(updates.contender, sample) if set_up.name == OWN_TRAINER else updates


def grpo(folder: Path) -> list[Run]:
    """On the questions of GSM8K that are closest to the wanted length."""
    tokenizer = load_tokenizer()
    chats = [[{"role": "user", "content": row["question"]}] for row in load_examples(folder / "gsm8k_test.jsonl")]
    chats.sort(key=lambda chat: abs(length(_templated(tokenizer, chat)) - 4 * ANSWER_TOKENS))
    ours = [SetUp(WITH_THE_LINE, size) for size in (ANSWERS, ANSWERS * PROMPTS)]
    set_ups = [*ours, *(SetUp("TRL", size) for size in (8, 4, 2))]
    return contest_in_processes(set_ups, partial(GrpoUpdates.on_cpu, [{"prompt": chat} for chat in chats[:PROMPTS]]))


@dataclass
class TrlUpdates:
    """Each call trains one epoch with one of TRL's trainers, as it comes but for the batch size and checkpointing."""

    contender: Contender
    records: list[Record]
    warm: bool = False

    @classmethod
    def on_cpu(cls, records: list[Record], set_up: SetUp) -> "TrlUpdates":
        return cls(Contender(set_up, load_model(workloads.INSTRUCT), load_tokenizer()), records)

    def __call__(self) -> Run:
        model = self.contender.model
        with quiet_folder() as folder:
            if not self.warm:
                if self.contender.set_up.is_ours:
                    enable_packing(model)
                self._trainer(folder, warm_up=True).train()
                self.warm = True
            trainer = self._trainer(folder)
            trainer.add_callback(positions := Positions())
            with positions.counting(model):
                result = timed(trainer, [])
        return result | {"computed": sum(positions.calls)} | self._counts(trainer)

    def _trainer(self, folder: str, warm_up: bool = False) -> Trainer:
        raise NotImplementedError

    def _counts(self, trainer: Trainer) -> Run:
        """The examples' `tokens`, and the `least` that could be computed."""
        raise NotImplementedError

    def _data(self, records: list[Record]) -> dict[str, Any]:
        from datasets import Dataset

        return {"train_dataset": Dataset.from_list(records), "processing_class": self.contender.tokenizer}

    def _settings(self, folder: str, per_update: int) -> dict[str, Any]:
        accumulation = per_update // self.contender.set_up.batch_size
        return self.contender.settings(folder, gradient_accumulation_steps=accumulation, learning_rate=0.0)


class DpoUpdates(TrlUpdates):
    def _trainer(self, folder: str, warm_up: bool = False) -> Trainer:
        from trl import DPOConfig, DPOTrainer

        short = [{"prompt": "One, two, three and four:", "chosen": " five", "rejected": " six and seven"}]
        args = DPOConfig(**self._settings(folder, PAIRS_PER_UPDATE), max_length=None)
        return DPOTrainer(self.contender.model, args=args, **self._data(short if warm_up else self.records))

    def _counts(self, trainer: Trainer) -> Run:
        """Once for the policy and once for the reference."""
        batch = trainer.data_collator(list(trainer.train_dataset))
        rows = [ids[mask > 0].numpy() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        return {"tokens": sum(map(len, rows)), "least": 2 * distinct_tokens([row[:-1] for row in rows])}


@dataclass
class GrpoUpdates(TrlUpdates):
    answer_tokens: int = ANSWER_TOKENS

    def _trainer(self, folder: str, warm_up: bool = False) -> Trainer:
        from trl import GRPOConfig, GRPOTrainer

        self._texts: list[np.ndarray] = []
        sampling = {"num_generations": ANSWERS, "max_completion_length": 2 if warm_up else self.answer_tokens}
        args = GRPOConfig(
            **self._settings(folder, ANSWERS * PROMPTS), **sampling, generation_kwargs={"use_cache": True}
        )
        records = [{"prompt": "One, two"}] * PROMPTS if warm_up else self.records
        return GRPOTrainer(self.contender.model, self._reward, args, **self._data(records))

    def _reward(self, prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Any will do: the work does not depend on it."""
        for prompt, answer in zip(prompts, completion_ids, strict=True):
            self._texts.append(np.array(_templated(self.contender.tokenizer, prompt)["input_ids"] + answer))
        return [float(len(set(answer))) for answer in completion_ids]

    def _counts(self, trainer: Trainer) -> Run:
        """Once to sample and once to learn."""
        size, texts = ANSWERS * PROMPTS, [text[:-1] for text in self._texts]
        least = sum(distinct_tokens(texts[at : at + size]) for at in range(0, len(texts), size))
        return {"tokens": sum(map(len, self._texts)), "least": 2 * least}


def _templated(tokenizer: Any, prompt: str | list[Record]) -> Record:
    is_text = isinstance(prompt, str)
    return tokenizer(prompt) if is_text else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
