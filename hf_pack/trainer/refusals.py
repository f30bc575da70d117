"""Inherited options that cannot mean what they meant unpacked. Each is refused by name, never ignored."""

from collections.abc import Iterable

import torch
import transformers
from accelerate import Accelerator
from transformers import TrainingArguments

from hf_pack.core.machine import world_size
from hf_pack.model.inspection import DATA_PARALLEL
from hf_pack.model.parallel import Parallel

FOREIGN_LOADER = (
    "PackingTrainer needs the loader that its own {} returns, and was given another. To keep yours, use the stock "
    "Trainer with enable_packing(model)."
)
# Inherited options that are refused or have no effect, and so are not listed by `--help all`.
UNLISTED = frozenset(
    {"parallelism_config", "auto_find_batch_size", "average_tokens_across_devices", "dataloader_in_order"}
    | {"ddp_static_graph", "label_names", "do_predict", "eval_accumulation_steps", "eval_use_gather_object"}
    | {"length_column_name", "remove_unused_columns", "local_rank"}
)


def refuse_overrides(kind: type, ours: type, training: bool, evaluating: bool) -> None:
    """Methods of the stock Trainer that ours never calls."""
    names = ["_get_train_sampler", "_get_dataloader", "_get_num_items_in_batch"] if training else []
    if evaluating:
        names += ["prediction_step", "_get_eval_sampler"]
    for name in names:
        if getattr(kind, name, None) is not getattr(ours, name, None):
            raise ValueError(
                f"{kind.__name__} overrides {name}, which PackingTrainer never calls. Remove it, or subclass the stock "
                "Trainer and call enable_packing(model)."
            )


def refuse_missing_hooks(names: Iterable[str]) -> None:
    """An override of a private method that transformers has dropped would never be called."""
    if missing := [name for name in names if not hasattr(transformers.Trainer, name)]:
        raise ImportError(
            f"PackingTrainer overrides Trainer.{missing[0]}, which transformers {transformers.__version__} does not "
            "have. Upgrade hf_pack, or install 'transformers>=5.17,<5.28'."
        )


def refuse_arguments(args: TrainingArguments) -> None:
    loaders, parallel = args.accelerator_config, args.parallelism_config
    optimizer = str(getattr(args.optim, "value", args.optim))
    sharded_by_position = [kind for kind in ("tp", "cp", "sp") if getattr(parallel, f"{kind}_size", 1) > 1]
    refusals = [
        (
            sharded_by_position,
            f"parallelism_config with {'/'.join(sharded_by_position)}_size above 1 (tensor, context or sequence "
            "parallelism) is not supported. Use DDP or FSDP2.",
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size would restart with other batches. Remove it: max_tokens_per_forward='auto' fits "
            "memory without changing the update.",
        ),
        (
            not args.average_tokens_across_devices and args.world_size > 1,
            "average_tokens_across_devices=False would make the update depend on the number of processes. Remove it.",
        ),
        (
            loaders.split_batches or loaders.dispatch_batches,
            "accelerator_config's split_batches and dispatch_batches cut batches by rows, and a pack is one. "
            "Remove them.",
        ),
        (
            not args.dataloader_in_order and args.dataloader_num_workers,
            "dataloader_in_order=False would make updates depend on the workers' timing. Remove it.",
        ),
        (args.ddp_static_graph, "ddp_static_graph needs the same passes in every step, and packs vary. Remove it."),
        (
            "lomo" in optimizer or "layerwise" in optimizer,
            f"optim={optimizer!r} steps during backward, so each pass would be an update. Choose another optimizer.",
        ),
        (
            args.label_names not in (None, ["labels"]),
            f"label_names={args.label_names} is not supported. Call the column 'labels', or set label_column.",
        ),
    ]
    for applies, message in refusals:
        if applies:
            raise ValueError(message)


def refuse_setup(args: TrainingArguments, accelerator: Accelerator, model: torch.nn.Module) -> None:
    """What only shows once the accelerator and the model exist."""
    if args.n_gpu > 1:  # the Trainer has set it to 1 if a device_map spreads the model over the GPUs
        raise ValueError(f"Several GPUs in one process mean DataParallel. {DATA_PARALLEL}")
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if args.fsdp and plugin is None:
        raise ValueError(
            "fsdp needs GPUs; on a CPU it would silently run DDP. Remove it, or load with distributed_config."
        )
    if plugin is not None and plugin.fsdp_version != 2:
        raise ValueError("fsdp version 1 is not supported. Set fsdp_config={'version': 2}.")
    parallel = getattr(accelerator, "parallelism_config", None)
    sizes = [
        getattr(model, "tp_size", None) or 1,
        *(getattr(parallel, f"{kind}_size", 1) for kind in ("tp", "cp", "sp")),
    ]
    if max(sizes) > 1:
        raise ValueError("Tensor, context and sequence parallelism are not supported. Use DDP or FSDP2.")
    if args.deepspeed_plugin is not None:  # which keeps its own copy of the trained weights in float32
        if accelerator.state.deepspeed_plugin is None:
            raise ValueError("With use_cpu=True, deepspeed would be ignored. Remove one of them.")
    elif args.mixed_precision == "fp16" and any(
        p.requires_grad and p.dtype == torch.float16 for p in model.parameters()
    ):
        raise ValueError(
            "fp16=True needs the trained weights in float32. Load the model in float32, or train adapters."
        )


def refuse_unjoined_ranks(wrapped: torch.nn.Module) -> None:
    """Each process would train a copy on its own share, and only the first one's would be saved."""
    if world_size() > 1 and not Parallel.of(wrapped).joins_gradients:
        raise ValueError(
            f"There are {world_size()} processes, but the model is in no engine, such as DDP, so nothing would join "
            "their gradients. Give the trainer an unwrapped model with trainable weights, and on CPUs set use_cpu=True."
        )
