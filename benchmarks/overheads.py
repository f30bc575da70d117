"""What long packs and the search for prefixes cost."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.pace import paced
from benchmarks.workloads import WORKLOADS, tokenise
from hf_pack.planning.sharing import find_sharing


def measure(folder: Path) -> dict[str, Any]:
    everything = tokenise("dolly", str(folder / WORKLOADS["dolly"].file))
    count = int(np.searchsorted(np.cumsum([len(own["input_ids"]) for own in everything]), 8192, side="right"))
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "examples.json")).write_text(json.dumps(everything))
        common = {"workload": "dolly", "examples_file": str(file), "contender": "hf_pack", "count": count}
        runs = {
            name: paced("benchmarks.contenders:train", batch_size=rows, options=options, **common)
            for name, rows, options in (
                ("1,024 tokens per pack", 1, {}),
                ("8,192 tokens per pack, passes sized automatically", 8, {}),
                ("8,192 tokens per pack, in one pass", 8, {"max_tokens_per_forward": 8192}),
            )
        }
    strangers = [
        np.random.default_rng(seed).integers(49_152, size=len(own["input_ids"]))
        for seed, own in enumerate(everything[:count])
    ]
    started = time.perf_counter()
    for _ in range(100):
        assert find_sharing(strangers) is None
    return {
        "pack_sizes": runs,
        "search_seconds_per_token": (time.perf_counter() - started) / 100 / sum(map(len, strangers)),
    }
