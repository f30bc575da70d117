"""Which of two evaluations is the better one."""

import re
from collections.abc import Collection, Mapping

from transformers import TrainingArguments
from transformers.trainer_utils import default_compute_objective

from hf_pack.evaluation.metrics import BUILT_IN
from hf_pack.evaluation.texts import EXACT_MATCH
from hf_pack.objectives.objective import Objective

_LOWER_IS_BETTER = ("perplexity", "mse", "rmse", "mae", "wer", "cer", "rewards/rejected", "logps/rejected")
_UNASKED = re.compile(
    r"_(examples|targets|perplexity|nll_loss|(rewards|logps)/\w+|log_odds_\w+|model_preparation_time)$"
)


def settle_direction(args: TrainingArguments, datasets: Collection[str] = ()) -> None:
    """The stock arguments take every name but a loss's for higher-is-better, and do not say when they have guessed."""
    if not (metric := (args.metric_for_best_model or "").removeprefix("eval_")):
        return
    names = {metric, *(metric.removeprefix(f"{dataset}_") for dataset in datasets)}
    if not names.isdisjoint(_LOWER_IS_BETTER) and not getattr(args, "_direction_given", False):
        args.greater_is_better = False
    elif args.greater_is_better is None:  # the metric was set later
        args.greater_is_better = not metric.endswith("loss")


def search_objective(metrics: Mapping[str, float]) -> float:
    """The stock default, which sums all metrics beside the loss, without those that we report unasked."""
    return default_compute_objective({name: value for name, value in metrics.items() if not _UNASKED.search(name)})


def refuse_unforeseen_metric(
    metric: str, asked: Collection[str], objective: Objective, generates: bool, datasets: Collection[str]
) -> None:
    """For a run with built-in metrics only, whose names are known before it evaluates."""
    if (objective._has_metrics or generates) and not _built_in(metric):
        return
    names = ["loss", *asked, "examples", "targets", "runtime", "samples_per_second", "steps_per_second"]
    names += (
        ["perplexity"] * objective._has_perplexity + [EXACT_MATCH] * generates + ["nll_loss"] * objective._has_metrics
    )
    prefixes = [f"eval_{dataset}_" for dataset in datasets] or ["eval_"]
    refuse_missing_metric(metric, [prefix + name for prefix in prefixes for name in names])


def refuse_missing_metric(metric: str, reported: Collection[str]) -> None:
    """`reported` are the names that an evaluation gives, with `eval_`."""
    names = [name.removeprefix("eval_") for name in reported if name.startswith("eval_")]
    if (metric := metric.removeprefix("eval_")) in names:
        return
    known = _built_in(metric)
    if by_dataset := [name for name in names if name.endswith(f"_{metric}") and not name.endswith("nll_loss")]:
        advice = f"Each dataset has metrics of its own. Pass --metric_for_best_model {by_dataset[0]}."
    elif known and known not in ("loss", "perplexity"):
        advice = f"Ask for it with {'--predict_with_generate' if known == EXACT_MATCH else f'--eval_metrics {known}'}."
    else:
        advice = f"Choose from {', '.join(name for name in names if not name.endswith(('_runtime', '_second')))}."
    raise ValueError(f"metric_for_best_model is {metric!r}, which the evaluation does not report. {advice}")


def _built_in(metric: str) -> str | None:
    return max((name for name in BUILT_IN if f"_{metric}".endswith(f"_{name}")), key=len, default=None)
