"""Runs of a script, through the public names only, so that any release can write their checkpoints:

    PYTHONPATH=<that release>:tests python tests/released/runs.py tests/released/<its version>

The records are model-written.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import reference
import tiny
from safetensors.torch import save_file

TEMPLATE = (
    "{% if tools %}[t]{{ tools[0].function.name }}{% endif %}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def tool_chat(number):
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"key": "k" * number}}}
    messages = [
        {"role": "user", "content": "q" * number},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(number)},
        {"role": "assistant", "content": "ok"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "look_up"}}]}


CHATS = [tool_chat(number) for number in range(1, 13)]
TEXTS = [{"text": "ab" * number} for number in range(1, 13)]
PAIRS = [{"question": "q" * number, "chosen": "yes" + "!" * (number % 3), "rejected": "no"} for number in range(1, 25)]
CASES = {
    "mixture": ({"chats": CHATS, "texts": TEXTS}, {"dataset_weights": [2, 1]}),
    "stream": (lambda: iter(CHATS), {"max_length": 96}),
    "dpo": (PAIRS, {"objective": "dpo"}),
}


def train(case, folder, checkpoint=None, **options):
    model = tiny.model(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    options = CASES[case][1] | {"output_dir": str(folder), "per_device_train_batch_size": 2, "max_steps": 6} | options
    given = {"processing_class": tiny.tokenizer(TEMPLATE)}
    trainer = reference.trainer(model, CASES[case][0], given=given, **options)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


if __name__ == "__main__":
    for case in CASES:
        stored = Path(sys.argv[1], case)
        with tempfile.TemporaryDirectory() as folder:
            trainer = train(case, folder, save_strategy="steps", save_steps=3)
            shutil.copytree(Path(folder, "checkpoint-3"), stored / "checkpoint-3")
        save_file(reference.weights(trainer.model), stored / "final.safetensors")
