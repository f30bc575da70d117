"""Losses of a pair. c and r are the summed log-probabilities of its chosen and its rejected answer."""

from collections.abc import Callable, Sequence
from copy import copy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from hf_pack.core.example import Example
from hf_pack.core.options import PackingOptions
from hf_pack.core.pack import on_device
from hf_pack.core.traits import Traits
from hf_pack.data.pairs import MARGIN, Pairs
from hf_pack.data.shapes import SIDES
from hf_pack.data.source import Source
from hf_pack.model.states import States
from hf_pack.objectives.objective import Objective, Run
from hf_pack.objectives.reference import Reference, Scores, key_of

SIMPO_GAMMA = 0.5
ROUNDING = 1e-6  # of the numbers that a margin is the difference of; a smaller one is a tie
Values = dict[str, torch.Tensor]


class PairLoss(Objective):
    sequences = tuple(SIDES)
    _built_in = _has_metrics = _asked_for = _prefers_first = True
    _kind = "pairs"
    _schema = Pairs

    def __init__(self, options: PackingOptions) -> None:
        self.beta, self.margin = options.preference_beta, options.preference_margin
        self.sft_weight, self.centering = options.preference_sft_weight, options.preference_centering
        self._teaches_text = self._teaches_text or bool(self.sft_weight)
        self._with_dropout = options.preference_dropout

    def count(self, example: Example) -> float:
        return len(example.sequences) // 2  # a single text is only scored

    def loss(self, states: States) -> Values:
        sums = states.sequence_log_probs().view(-1, 2)
        means = sums / _counts(states).to(sums.device)
        values = self.of_answers(states, sums, means)
        if self.sft_weight:
            values |= {"loss": values["loss"] - self.sft_weight * means[:, 0], "nll_loss": -means[:, 0]}
        return values

    def of_answers(self, states: States, sums: torch.Tensor, means: torch.Tensor) -> Values:
        """Both are [pairs, 2]: (c, r), and each over its answer's tokens."""
        raise NotImplementedError

    def _name(self, traits: Traits) -> str:
        name, sft = f"{type(self).__name__} on pairs", f", SFT weight {self.sft_weight:g}" if self.sft_weight else ""
        return f"{name}; beta {self.beta:g}{sft}" if traits.causal else name


def _reported(rewards: torch.Tensor, made_of: torch.Tensor, log_probs: torch.Tensor | None) -> Values:
    chosen, rejected = rewards.unbind(1)
    values = {"rewards/chosen": chosen, "rewards/rejected": rejected, "rewards/margins": chosen - rejected}
    values["rewards/accuracies"] = chosen - rejected > ROUNDING * made_of.abs().sum(1)
    return (
        values if log_probs is None else values | {"logps/chosen": log_probs[:, 0], "logps/rejected": log_probs[:, 1]}
    )


def _lead(values: torch.Tensor) -> torch.Tensor:
    return values[:, 0] - values[:, 1]


class DPO(PairLoss):
    def __init__(self, options: PackingOptions, reference: Reference) -> None:
        super().__init__(options)
        self.reference, self.scores = reference, reference.scores

    def of_answers(self, states: States, sums: torch.Tensor, means: torch.Tensor) -> Values:
        gains = sums - self._reference(states, sums)
        return {"loss": self.of_gains(states, gains)} | _reported(self.beta * gains, self.beta * sums, sums)

    def of_gains(self, states: States, gains: torch.Tensor) -> torch.Tensor:
        return -F.logsigmoid(self.beta * _lead(gains))

    def _reference(self, states: States, sums: torch.Tensor) -> torch.Tensor:
        if not self.scores.fixed:
            return sums.detach()
        scores = [self.scores.get(key_of(example)) for example in states.pack.examples]
        if any(score is None for score in scores):
            raise ValueError("The reference has not scored this pair. Edit pairs in the dataset, not in a batch.")
        return on_device(np.array(scores), sums.device)

    def _remember(self, model: nn.Module, folder: str, *, streams: bool, resuming: bool) -> None:
        self.reference.remember(model, folder, streams, resuming)

    def _start(self, run: Run, evaluation_data: Callable[[], list[Source]], checkpoint: str | None) -> None:
        self.reference.begin(run, evaluation_data(), checkpoint)

    def _before(self, run: Run, examples: Sequence[Example]) -> None:
        self.reference.cover(run, examples)

    def _save(self, checkpoint: Path) -> None:
        self.reference.save(checkpoint)

    def _for_dry_runs(self) -> Objective:
        twin = copy(self)
        twin.scores = Scores()
        return twin


class IPO(DPO):
    def of_gains(self, states: States, gains: torch.Tensor) -> torch.Tensor:
        return (_lead(gains / _counts(states).to(gains.device)) - 1 / (2 * self.beta)) ** 2


class ORPO(PairLoss):
    _teaches_text = True

    def of_answers(self, states: States, sums: torch.Tensor, means: torch.Tensor) -> Values:
        odds = _lead(means - torch.log(-torch.expm1(means.clamp(max=-1e-7))))
        terms = {"nll_loss": -means[:, 0], "log_odds_ratio": F.logsigmoid(odds), "log_odds_chosen": odds}
        loss = terms["nll_loss"] - self.beta * terms["log_odds_ratio"]
        return {"loss": loss} | terms | _reported(self.beta * means, self.beta * means, means)


class SimPO(PairLoss):
    def of_answers(self, states: States, sums: torch.Tensor, means: torch.Tensor) -> Values:
        loss = -F.logsigmoid(self.beta * _lead(means) - (SIMPO_GAMMA if self.margin is None else self.margin))
        return {"loss": loss} | _reported(self.beta * means, self.beta * means, means)


class Reward(PairLoss):
    """Bradley and Terry's model, for a head with one output. A column `margin` adds to the margin."""

    _kind = "reward"

    def loss(self, states: States) -> Values:
        rewards = states.logits().float().view(-1, 2)
        margins = np.array([np.sum(pair.columns.get(MARGIN, 0)) for pair in states.pack.examples], np.float32)
        lead = _lead(rewards) - on_device(margins + np.float32(self.margin or 0), rewards.device)
        values = _reported(rewards, rewards, None) | {"mean_reward": rewards.mean(1)}
        values |= {"accuracy": values["rewards/accuracies"], "margin": values["rewards/margins"]}
        return {"loss": -F.logsigmoid(lead) + self.centering * rewards.sum(1) ** 2} | values


def _counts(states: States) -> torch.Tensor:
    """[pairs, 2]: the tokens of each answer."""
    counts = np.array([max(1, side.targets) for side in states.pack.sequences], np.float32)
    return on_device(counts.reshape(-1, 2), states.device)
