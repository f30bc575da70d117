"""Which objective a trainer's arguments ask for."""

from collections.abc import Callable

import torch
from torch import nn

from hf_pack.core.options import PackingOptions
from hf_pack.core.traits import Traits
from hf_pack.objectives.distillation import Distillation
from hf_pack.objectives.function import FunctionLoss
from hf_pack.objectives.objective import Objective
from hf_pack.objectives.usual import usual_objective


def choose_objective(
    traits: Traits,
    options: PackingOptions,
    smoothing: float,
    *,
    objective: Objective | None,
    teacher: nn.Module | None,
    compute_loss_func: Callable[..., torch.Tensor] | None,
) -> Objective:
    ways = {"objective": objective, "teacher": teacher, "compute_loss_func": compute_loss_func}
    if len(given := [name for name, value in ways.items() if value is not None]) > 1:
        raise ValueError(f"{' and '.join(given)} each say what the loss is. Keep one, or combine them in an Objective.")
    if teacher is None and (options.distillation_temperature != 1 or options.distillation_hard_share):
        raise ValueError("distillation_temperature and distillation_hard_share need PackingTrainer(teacher=...).")
    if traits.takes_pack and given and compute_loss_func is None:
        raise ValueError(f"A module that takes `pack` returns its own loss, so {given[0]}= does not apply. Remove it.")
    if objective is not None:
        if not isinstance(objective, Objective):
            raise ValueError(f"objective must be an instance of a subclass of hf_pack.Objective, not {objective!r}.")
        if smoothing:
            raise ValueError("label_smoothing_factor does not reach an Objective. Set it to 0, and smooth in its loss.")
        return objective
    if traits.spans and compute_loss_func is not None:
        raise ValueError("compute_loss_func cannot be given a span's two labels. Write an Objective.")
    usual = usual_objective(traits, smoothing)
    if teacher is not None:
        return Distillation(
            traits, smoothing, teacher, options.distillation_temperature, options.distillation_hard_share
        )
    return usual if compute_loss_func is None or traits.takes_pack else FunctionLoss(compute_loss_func, traits)
