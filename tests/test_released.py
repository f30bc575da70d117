"""What users stored with a released version still opens.

`released/0.1.0` holds a checkpoint and the final weights of `run("run", save_strategy="steps", save_steps=3)`, as that
release wrote them.
"""

import shutil
from pathlib import Path

import reference
import tiny
import torch
from safetensors.torch import load_file

from hf_pack import PackingArguments

STORED = Path(__file__).parent / "released" / "0.1.0"
EXAMPLES = [{"input_ids": [4 + (7 * row + 3 * at) % 90 for at in range(3 + 5 * row % 19)]} for row in range(24)]


def run(folder, checkpoint=None, **options):
    """Two epochs of four updates, with automatic packs, accumulation and AdamW."""
    model = tiny.model(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    options |= {"optim": "adamw_torch", "learning_rate": 1e-2, "lr_scheduler_type": "linear", "num_train_epochs": 2}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = reference.trainer(model, EXAMPLES, output_dir=str(folder), **sizes, **options)
    trainer.train(checkpoint)
    return trainer


def test_a_checkpoint_of_the_first_release_resumes_to_that_releases_weights(tmp_path):
    shutil.copytree(STORED / "checkpoint-3", tmp_path / "checkpoint-3")
    trainer = run(tmp_path, True)
    assert trainer.state.global_step == 8 and trainer._session.meter.total.examples < 2 * len(EXAMPLES)
    reference.assert_equal(reference.weights(trainer.model), load_file(STORED / "final.safetensors"))


def test_its_arguments_still_load():
    args = torch.load(STORED / "checkpoint-3" / "training_args.bin", weights_only=False)
    assert isinstance(args, PackingArguments) and args.packing_ratio == "auto"
