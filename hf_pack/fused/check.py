"""The kernels' gradients against autograd's. A model is verified without gradients, so this covers the way back."""

from functools import cache

import torch
import torch.nn.functional as F

from hf_pack.core.modes import random_state_kept
from hf_pack.fused.gated import SILU, gated, gated_mlp
from hf_pack.fused.norm import rms_norm
from hf_pack.fused.projection import Weights, project
from hf_pack.fused.rotary import rotate

SIZE, RANK, SCALE, EPS = 8, 2, 0.5, 1e-6
TOLERANCE = 0.02  # wide enough for TF32; a wrong formula is off by far more


@cache
def check_gradients(device: torch.device) -> None:
    """Raises if they differ."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        for dropout in (0.0, 0.25):
            _compare(device, dropout)


def _compare(device: torch.device, dropout: float) -> None:
    generator = torch.Generator().manual_seed(0)
    shapes = [(6, SIZE)] * 3 + [(SIZE,), (SIZE, SIZE), (SIZE,), (RANK, SIZE), (SIZE, RANK)]
    drawn = (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
    cos, sin, *learned = (tensor.to(device) for tensor in drawn)
    x, gain, weight, bias, a, b = (tensor.requires_grad_() for tensor in learned)

    def adapted(x: torch.Tensor) -> torch.Tensor:
        seen = torch.native_dropout(x, dropout, True)[0] if dropout else x
        return F.linear(x, weight, bias) + SCALE * seen @ a.t() @ b.t()

    with random_state_kept(device):  # so both draw the same masks
        weights = Weights(weight, bias, a, b, SCALE, dropout)
        q, k = rotate(project(rms_norm(x, gain, EPS), weights), x, cos, sin)
        fused = gated(SILU, q, k, weights) + gated_mlp(SILU, x, weights, weights, weights)
    with random_state_kept(device):
        normed = x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * gain
        q, k = (
            own * cos + torch.cat([-own[:, SIZE // 2 :], own[:, : SIZE // 2]], -1) * sin for own in (adapted(normed), x)
        )
        plain = adapted(F.silu(q) * k) + adapted(F.silu(adapted(x)) * adapted(x))

    got, wanted = (torch.autograd.grad(output.square().sum(), learned) for output in (fused, plain))
    if not all((own - other).norm() <= TOLERANCE * other.norm() for own, other in zip(got, wanted, strict=True)):
        raise RuntimeError("their gradients are wrong on this device")
