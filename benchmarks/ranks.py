"""Several processes: what an update sends under each engine, and how evenly many ranks would be loaded."""

import json
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness import OURS, Run, quiet_folder
from benchmarks.workloads import DOLLY, Record, length, tokenise
from hf_pack import PackingArguments, PackingTrainer
from hf_pack.planning.passes import compute_cost
from hf_pack.planning.sampler import Batching, PackSampler

ENGINES = ("DDP", "FSDP2", "ZeRO-1", "ZeRO-2", "ZeRO-3")
BATCH, ACCUMULATION, UPDATES, WARM_UP = 2, 2, 6, 3
RANKS, PER_RANK, HIDDEN_SIZE = (8, 64, 512), (4, 8, 16), 4096


def measure(folder: Path) -> Run:
    records = tokenise("dolly", folder / DOLLY.file, 1024)
    engines = [engine for engine in ENGINES if "ZeRO" not in engine or find_spec("deepspeed")]
    lengths = np.array(list(map(length, records)))
    return {
        "traffic": {engine: {name: _on_two(records, engine, name) for name in ("stock", OURS)} for engine in engines},
        "balance": [_balance(lengths, ranks, examples) for ranks in RANKS for examples in PER_RANK],
    }


def _balance(sample: np.ndarray, ranks: int, examples: int, updates: int = 5) -> Run:
    """The slowest rank's cost over the mean, as the sampler deals an update, and as the stock one does.

    No dealing has less than the longest example alone.
    """
    lengths = np.random.default_rng(0).choice(sample, updates * ranks * examples)
    costs, result = compute_cost(lengths, HIDDEN_SIZE), {"ranks": ranks, "examples": examples}
    for name in ("stock", OURS):
        batching = partial(Batching, 1024, examples, ranks=ranks, hidden_size=HIDDEN_SIZE, balance=name == OURS)
        draws = [list(PackSampler(lengths, batching(rank=rank))) for rank in range(ranks)]
        work = np.array([[costs[draw.indices].sum() for draw in of_a_rank] for of_a_rank in draws])
        result[name] = (work.max(0) / work.mean(0)).mean() - 1
    dealt = (np.concatenate([draw.indices for draw in update]) for update in zip(*draws, strict=True))
    result["least"] = np.mean([max(0, costs[update].max() * ranks / costs[update].sum() - 1) for update in dealt])
    return result


class _Traffic(TorchDispatchMode, transformers.TrainerCallback):
    """Counts the collectives of the updates after the warm-up, each with the bytes of its largest side."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self._counting, self._kind = Counter[str](), False, ""

    def of_the_host(self, gather: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Objects go through a group of their own, and use no link between cards."""
        self._kind = "host_"
        gather(*args, **kwargs)
        self._kind = ""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._counting = WARM_UP <= state.global_step < UPDATES

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._counting and "c10d" in func.namespace and "wait" not in func.__name__:
            sides = ([leaf.nbytes for leaf in tree_leaves(side) if isinstance(leaf, torch.Tensor)] for side in args)
            self.counts.update({f"{self._kind}collectives": 1, f"{self._kind}bytes": max(map(sum, sides))})
        return func(*args, **(kwargs or {}))


def _on_two(records: list[Record], engine: str, name: str) -> Run:
    with quiet_folder() as folder:
        ranks = [get_context("spawn").Process(target=_rank, args=(at, folder, records, engine, name)) for at in (0, 1)]
        for step in ("start", "join"):
            for rank in ranks:
                getattr(rank, step)()
        return json.loads(Path(folder, "traffic.json").read_text())


def _rank(rank: int, folder: str, records: list[Record], engine: str, name: str) -> None:
    """All weights of a small Llama are trained."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    settings: dict[str, Any] = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": ACCUMULATION}
    settings |= {"max_steps": UPDATES, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "num_attention_heads": 4}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **sizes)).save_pretrained(folder)
    dist.barrier()
    settings |= _zero(int(engine[-1])) if "ZeRO" in engine else {"use_cpu": True}
    args = (PackingArguments if name == OURS else transformers.TrainingArguments)(f"{folder}/run", **settings)
    sharded = {"distributed_config": transformers.DistributedConfig(fsdp_size=2)} if engine == "FSDP2" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **sharded)
    rows = [{"input_ids": (ids := [token % 1024 for token in one["input_ids"]]), "labels": ids} for one in records]
    given: dict[str, Any] = {"train_dataset": rows, "callbacks": [traffic := _Traffic()]}
    trainer = (
        PackingTrainer(model, args, **given) if name == OURS else transformers.Trainer(model, args, _padded, **given)
    )
    with traffic, mock.patch.object(dist, "all_gather_object", partial(traffic.of_the_host, dist.all_gather_object)):
        trainer.train()
    if rank == 0:
        counts = {what: count / (UPDATES - WARM_UP) for what, count in traffic.counts.items()}
        Path(folder, "traffic.json").write_text(json.dumps(counts))


def _zero(stage: int) -> dict[str, Any]:
    """accelerate would not count DeepSpeed's processes on a CPU."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)).start()
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    zero = {"stage": stage} | dict.fromkeys(sizes if stage == 3 else sizes[:1], "auto")
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    return {"deepspeed": auto | {"zero_optimization": zero}}


def _padded(rows: list[Record]) -> dict[str, torch.Tensor]:
    pad = partial(torch.nn.utils.rnn.pad_sequence, [torch.tensor(row["input_ids"]) for row in rows], True)
    return {"input_ids": pad(0), "labels": pad(-100)}
