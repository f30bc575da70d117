"""The GPU tests and benchmarks under a 24 GiB cap, on models built from configs. Needs no download.

python -m benchmarks.gpu
python -m benchmarks.gpu --miniature     # the same steps on a CPU, with a tiny model
"""

import argparse
import copy
import importlib.util
import os
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models

from benchmarks.contenders import build, timed
from benchmarks.harness import ENVIRONMENT, ROOT, isolated, save
from benchmarks.shapes import SHAPES
from hf_pack.memory.budget import cap_memory, is_out_of_memory, release_memory
from hf_pack.sizes import GIB

EXAMPLES = {"Llama-3.2-1B": 256, "Llama-3-8B": 96}
CONTENDERS = {
    "padded": (4, 16),
    "group_by_length": (4, 16),
    "batch_rebalance": (4,),
    "flattening": (4, 16),
    "TRL": (1, 4),
    "hf_pack": (2, 8),
}
TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "head_dim": 8,
}


def instruction_like(count: int, vocabulary: int) -> list[dict[str, Any]]:
    """Random tokens, in lengths spread like those of short instruction data; the last 40% are targets."""
    rng, examples = np.random.default_rng(0), []
    for length in np.clip(rng.lognormal(5.0, 0.75, count), 20, 1024).astype(int).tolist():
        ids, prompt = list(map(int, rng.integers(2, vocabulary, size=(length,)))), int(0.6 * length)
        examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return examples


def compare(shape: str, miniature: bool) -> list[dict[str, Any]]:
    """All contenders share this process, because a card's peak can be reset and start-up is slow."""
    device, config = torch.device("cpu") if miniature else torch.device("cuda", 0), copy.deepcopy(SHAPES[shape])
    config.update(TINY if miniature else {})
    cap_memory(device, 24 * GIB)
    examples = instruction_like(16 if miniature else EXAMPLES[shape], config.vocab_size)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")

    def attempt(contender: str, size: int, checkpointing: bool) -> dict[str, Any]:
        with device:
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
        with tempfile.TemporaryDirectory() as folder:
            common = {
                "output_dir": folder,
                "use_cpu": miniature,
                "bf16": True,
                "per_device_train_batch_size": size,
                "gradient_checkpointing": checkpointing,
            }
            arguments = contender, model, tokenizer, transformers.DataCollatorForSeq2Seq(tokenizer), examples
            build(*arguments, common | {"max_steps": 1}, {}).train()  # warm-up
            if not miniature:
                torch.cuda.reset_peak_memory_stats()
            result = timed(build(*arguments, common, {}), examples)
        start, end = result.pop("span")
        return result | {"tokens_per_second": result["tokens"] / (end - start)}

    rows = []
    for contender, sizes in CONTENDERS.items():
        for size in sizes[: 1 if miniature else None] if contender != "TRL" or importlib.util.find_spec("trl") else ():
            result: dict[str, Any] = {"failed": "out of memory"}
            for checkpointing in (False, True):  # everyone may checkpoint if they must
                try:
                    result = attempt(contender, size, checkpointing) | {"checkpointing": checkpointing}
                    break
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                finally:
                    release_memory()
                release_memory()  # again, now that the exception has let go of the model
            rows.append({"contender": contender, "batch_size": size} | result)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--miniature", action="store_true")
    miniature = parser.parse_args().miniature
    if not miniature and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. Pass --miniature to rehearse on the CPU.")
    ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = "" if miniature else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = ENVIRONMENT | {"HF_PACK_TEST_DEVICE": "cpu" if miniature else "cuda"}
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"], cwd=ROOT, env=environment)
    results: dict[str, Any] = {}
    for shape in list(EXAMPLES)[: 1 if miniature else None]:
        results[shape] = isolated("benchmarks.gpu:compare", shape=shape, miniature=miniature)
        print(shape, *results[shape], sep="\n  ", flush=True)
        if not miniature:
            save("gpu", results)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
