"""Trains with the real Liger and checks against the model without it. Liger rewrites transformers for the whole
process, so `test_liger.py` runs this in one of its own. Without a GPU, Triton's interpreter runs the kernels;
that of Triton 3.6 needs a numpy below 2.4.
"""

import copy
import os

import torch

if ON_CPU := not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import reference
import tiny
import transformers
import triton.language as tl
from liger_kernel.ops import rms_norm, rope, swiglu
from model.test_exactness import with_prefixes

from hf_pack import DataCollatorForPacking


class Scalar(float):
    def to(self, dtype):
        return float(self)


if ON_CPU:  # the interpreter has no libdevice, and hands floats to a kernel as they are
    rms_norm.rsqrt, swiglu.float = lambda x: tl.rsqrt(x), Scalar

launches = []
for module, name in ((rms_norm, "rms_norm_backward"), (rope, "rope_backward"), (swiglu, "swiglu_backward")):

    def counted(*args, name=name, kernel=getattr(module, name), **kwargs):  # noqa: B008
        launches.append(name)
        return kernel(*args, **kwargs)

    setattr(module, name, counted)

EXAMPLES = with_prefixes()[:3]
MODELS = [tiny.model(num_hidden_layers=1) for _ in range(3)]
MODELS[1] = tiny.with_lora(MODELS[1])
stocks = [copy.deepcopy(model) for model in MODELS]
for stock in stocks:  # before Liger has touched anything
    reference.descend(stock, [EXAMPLES])


def check(trainer, stock):
    launches.clear()
    trainer.train()
    reference.assert_equal(reference.weights(trainer.model.cpu()), reference.weights(stock), 1e-4)
    assert set(launches) == {"rms_norm_backward", "rope_backward", "swiglu_backward"}


for model, stock, checkpointing in zip(MODELS[:2], stocks, (False, True), strict=False):
    options = {"use_cpu": ON_CPU, "use_liger_kernel": True, "gradient_checkpointing": checkpointing}
    check(trainer := reference.trainer(model, EXAMPLES, **options), stock)
    report = trainer._session.report
    assert report.packed and report.reason is None and report.strategy.sharing, report


def with_the_collator(model, **options):
    args = reference.stock_arguments(use_cpu=ON_CPU, use_liger_kernel=True, **options)
    return transformers.Trainer(model, args, DataCollatorForPacking(model=model), EXAMPLES)


with pytest.raises(RuntimeError, match="liger_kernel_config={'fused_linear_cross_entropy': False}"):
    with_the_collator(copy.deepcopy(MODELS[2])).train()
check(with_the_collator(MODELS[2], liger_kernel_config={"fused_linear_cross_entropy": False}), stocks[2])
print("Liger agrees")
