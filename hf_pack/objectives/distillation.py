"""Learning a teacher's distribution at the targets. Both heads run chunk by chunk, side by side."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from hf_pack.core.modes import cast
from hf_pack.core.traits import Traits
from hf_pack.model.head import cross_entropy
from hf_pack.model.inspection import read_traits
from hf_pack.model.runner import encode_pack
from hf_pack.model.states import States
from hf_pack.objectives.objective import Terms
from hf_pack.objectives.usual import TargetLoss


class Distillation(TargetLoss):
    """(1 - hard_share) T^2 KL(teacher, student) at temperature T, plus hard_share times the usual cross-entropy."""

    _asked_for = True

    def __init__(
        self, traits: Traits, smoothing: float, teacher: nn.Module, temperature: float, hard_share: float
    ) -> None:
        super().__init__(traits, smoothing)
        self.teacher, self.temperature, self.hard_share = teacher, temperature, hard_share
        self._teaches_text = bool(hard_share)
        _refuse_mismatch(traits, read_traits(teacher))
        if smoothing and not hard_share:
            raise ValueError("label_smoothing_factor applies to the labels' loss, and distillation_hard_share is 0.")

    def _name(self, traits: Traits) -> str:
        return f"{traits.task} from a teacher; temperature {self.temperature:g}, hard share {self.hard_share:g}"

    def _terms(self, states: States) -> Terms:
        if states.model_losses is not None and self.hard_share:
            raise ValueError(
                "The student computes a loss of its own, which cannot be mixed in. Set distillation_hard_share=0."
            )
        if states.traits.pooled and np.asarray(states.pack.examples[0].label).ndim:
            raise ValueError("A teacher needs one class per example, and these labels are vectors. Write an Objective.")
        if self.teacher.training:
            self.teacher.eval()
        with torch.no_grad():
            taught = encode_pack(self.teacher, states.pack, head=True)
        return self._over_targets(states, self._row_losses, taught)

    def _row_losses(self, logits: torch.Tensor, labels: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
        temperature, hard = self.temperature, self.hard_share
        soft = _Divergence.apply(logits, teacher_logits, temperature)
        return (1 - hard) * soft + hard * cross_entropy(logits, labels, self.smoothing) if hard else soft


class _Divergence(torch.autograd.Function):
    """T^2 KL per row, in fp32. Its slope is T (student's chances - teacher's), so one buffer is kept for backward."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, teacher_logits: torch.Tensor, temperature: float) -> torch.Tensor:
        got, wanted = (
            (values if temperature == 1 else values.float() / temperature).log_softmax(-1, dtype=torch.float32)
            for values in (logits, teacher_logits)
        )
        chances = wanted.exp()
        divergence = wanted.sub_(got).mul_(chances).masked_fill_(chances == 0, 0.0).sum(-1)
        ctx.save_for_backward(got.exp_().sub_(chances))
        ctx.temperature, ctx.dtype = temperature, logits.dtype
        return divergence * temperature**2

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return cast(ctx.saved_tensors[0].mul_(ctx.temperature * upstream[:, None]), ctx.dtype), None, None


def _refuse_mismatch(student: Traits, teacher: Traits) -> None:
    if student.task is not teacher.task:
        raise ValueError(f"The student is for {student.task} but the teacher for {teacher.task}. Load both alike.")
    named = [traits.label2id for traits in (student, teacher) if traits.classifies and "LABEL_0" not in traits.label2id]
    if len(named) == 2 and named[0] != named[1] and named[0].keys() == named[1].keys():
        raise ValueError("The teacher has its labels in another order. Load the student with the teacher's id2label.")
    scores = student.outputs in (None, 1) or student.spans or student.label_per_output
    if scores:
        raise ValueError("teacher= needs a head that gives a distribution. For another, write an Objective.")
    if student.outputs != teacher.outputs or (teacher.vocab_size or 0) < (student.vocab_size or 0):
        raise ValueError(
            f"The teacher has {teacher.outputs:,} outputs and a vocabulary of {teacher.vocab_size:,}, the student "
            f"{student.outputs:,} and {student.vocab_size:,}. They must share a tokenizer; if they do and only the "
            "padding of the vocabulary differs, call resize_token_embeddings(len(tokenizer)) on both."
        )
