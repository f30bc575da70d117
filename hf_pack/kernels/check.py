"""The kernels' gradients against autograd's. A model is verified without gradients, so this covers the way back."""

from functools import cache

import torch
import torch.nn.functional as F

from hf_pack.kernels.gated import SILU, gated
from hf_pack.kernels.norm import rms_norm
from hf_pack.kernels.projection import Weights, project
from hf_pack.kernels.rotary import rotate

SIZE, RANK, SCALE, EPS = 8, 2, 0.5, 1e-6
TOLERANCE = 0.02  # wide enough for TF32; a wrong formula is off by far more


@cache
def check_gradients(device: torch.device) -> None:
    """Raises if they differ."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(6, SIZE)] * 3 + [(SIZE,), (SIZE, SIZE), (SIZE,), (RANK, SIZE), (SIZE, RANK)]
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        drawn = (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
        cos, sin, *learned = (tensor.to(device) for tensor in drawn)
        x, gain, weight, bias, a, b = (tensor.requires_grad_() for tensor in learned)

        weights = Weights(weight, bias, a, b, SCALE)
        fused = gated(SILU, project(rms_norm(x, gain, EPS), weights), rotate(x, cos, sin), weights)

        normed, merged = x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * gain, weight + SCALE * b @ a
        rotated = x * cos + torch.cat([-x[:, SIZE // 2 :], x[:, : SIZE // 2]], -1) * sin
        plain = F.linear(F.silu(F.linear(normed, merged, bias)) * rotated, merged, bias)

        got, wanted = (torch.autograd.grad(output.square().sum(), learned) for output in (fused, plain))
    if not all((own - other).norm() <= TOLERANCE * other.norm() for own, other in zip(got, wanted, strict=True)):
        raise RuntimeError("their gradients are wrong on this device")
