"""What the probe's examples give alone, and how far a pack may be from that."""

from dataclasses import replace
from enum import Enum, auto
from math import inf, isfinite
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers.loss.loss_utils import LOSS_MAPPING

from hf_pack.core.pack import Pack
from hf_pack.model import families
from hf_pack.model.call import Call
from hf_pack.model.inspection import example_losses, loss_and_logits, text_config
from hf_pack.model.patches import Patch, override, patched
from hf_pack.model.verification.precision import Coarsest, with_single_precision_scores
from hf_pack.model.verification.probe import labelled_batch, logits_alone, rounding_noise, run_alone, without_chance
from hf_pack.model.wiring import use_attention

NOISE_MARGIN = 4  # times the error that one rounding of the embeddings causes
SMALLEST_TOLERANCE, LARGEST_TOLERANCE = 1e-4, 0.5  # examples that mix differ by about 1


class Attention(Enum):
    """A way of running is compared with the stock attention that rounds as it does."""

    PRECISE = auto()  # eager, with fp32 scores; not SDPA, which may ignore what eager code does
    EAGER = auto()
    OWN = auto()  # as the model was loaded


class _ClassWeights(TorchFunctionMode):
    """Notes a loss that weighs classes. A vocabulary has too many for the probe to hold each."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in (F.cross_entropy, F.nll_loss) and (kwargs or {}).get("weight") is not None
        return func(*args, **(kwargs or {}))


def attending(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if families.uses_interface(type(module))]


class Reference:
    def __init__(self, call: Call, how: Attention) -> None:
        model, modules = call.model, attending(call.model)
        self._call, self.patches = call, list[Patch]()
        if modules and how is not Attention.OWN:
            self.patches += use_attention(model.modules(), "eager")
        if how is Attention.PRECISE:
            self.patches += [override(module, with_single_precision_scores) for module in modules]
        with patched(self.patches):
            self._outputs = self._alone()
            with Coarsest(model) as coarsest:
                run_alone(replace(call, pack=Pack(call.pack.examples[:1])))
            self.dtype, step = coarsest.dtype, torch.finfo(coarsest.dtype).eps
            with patched(rounding_noise(model, step)):
                nudged = self._alone()
        config = text_config(model)
        experts = any(getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
        self._robust = experts and step > 1e-4  # in low precision, rounding sends the odd token to another expert
        self._robust |= NOISE_MARGIN * self.error(nudged) > LARGEST_TOLERANCE  # or to attend to another token
        noise = self.error(nudged)
        self.finite = isfinite(noise)
        self.tolerance = min(LARGEST_TOLERANCE, max(SMALLEST_TOLERANCE, 2 * step, NOISE_MARGIN * noise))

    def error(self, outputs: list[torch.Tensor]) -> float:
        """Infinite unless both sides are finite, but for tokens that the head forbids with -inf on both."""
        errors = []
        for got, wanted in zip(outputs, self._outputs, strict=True):
            if got.shape != wanted.shape:
                raise ValueError(f"the output has shape {tuple(got.shape)} instead of {tuple(wanted.shape)}")
            got, wanted = got.to(wanted.device, torch.float32), wanted.float()
            forbidden = torch.maximum(got, wanted) <= max(-1e30, torch.finfo(self.dtype).min)
            got, wanted = got.masked_fill(forbidden, 0.0), wanted.masked_fill(forbidden, 0.0)
            if forbidden.all(-1).any() or not (got.isfinite().all() and wanted.isfinite().all()):
                return inf
            scale = wanted.square().mean().sqrt().clamp(min=1e-2 if len(wanted) == len(self._call.pack) else 1e-12)
            by_row = ((got - wanted).square().mean(-1).sqrt() / scale).nan_to_num(inf, inf)
            errors.append(float((by_row.quantile(0.7) if self._robust else by_row.max()).nan_to_num(inf, inf)))
        return max(errors)

    def has_usual_loss(self) -> bool:
        """In training mode, on a batch with every class in it: class weights cancel out of one example's mean."""
        call, traits = self._call, self._call.traits
        if "labels" not in call.parameters or traits.choices:
            return True
        if (given := vars(call.model).get("_loss_function")) is not None and given not in LOSS_MAPPING.values():
            return False  # no probe can show that it treats every token alike
        inputs = labelled_batch(call)
        labels = inputs["labels"].clone()
        with patched(self.patches + without_chance(call.model)), _ClassWeights() as weights:
            loss, logits = loss_and_logits(output := call.forward(**call.arguments(**inputs)))
        if weights.seen:
            return False
        logits, labels = logits.float(), labels.to(logits.device)
        if traits.pooled:
            usual = [example_losses(logits.reshape(len(labels), -1), labels, traits.problem_type, 0.0).mean()]
        else:
            usual = [F.cross_entropy(logits.flatten(0, 1), labels.flatten())]
            if traits.causal:  # a few causal models leave the shift to the caller; a pack always shifts
                usual.append(F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
        tolerance = max(1e-4, 2 * torch.finfo(loss.dtype).eps)  # both come from the same logits
        router_loss = call.router_loss(output)
        loss = loss.float() - (0.0 if router_loss is None else router_loss)
        return any(torch.isclose(loss.to(value.device), value, rtol=tolerance, atol=tolerance) for value in usual)

    def _alone(self) -> list[torch.Tensor]:
        call = self._call
        rows = [logits_alone(call, outputs := run_alone(call))]
        if call.options.get("output_hidden_states"):
            rows.append(torch.cat([output["hidden_states"][-1][0] for output in outputs]))
        return rows
