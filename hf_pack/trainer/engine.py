"""What a trainer does beside the stock one so that DeepSpeed and accelerate's FSDP2 are right for this run."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from torch import nn
from torch.distributed import fsdp
from transformers import Trainer, TrainingArguments

from hf_pack.core.machine import local_processes, world_size
from hf_pack.core.patches import Patch, patched
from hf_pack.model import zero
from hf_pack.model.slices import with_4_bits_sharded
from hf_pack.training.checkpoints import has_one_disk

_NOT_SUPPORTED = ("tensor_parallel", "sequence_parallel_size", "pipeline", "expert_parallel", "compile")


class Engines:
    """Without DeepSpeed, it does nothing."""

    def __init__(self, args: TrainingArguments) -> None:
        """Before the stock trainer exists, which fills in the config's "auto" values."""
        plugin, self._for_inference = args.deepspeed_plugin, dict[nn.Module, Any]()
        given = HfDeepSpeedConfig(args.deepspeed) if args.deepspeed else plugin and plugin.hf_ds_config
        self._given: dict[str, Any] = copy.deepcopy(given.config) if given else {}
        for name in _NOT_SUPPORTED:
            if self._given.get(name) not in (None, 1, {}, {"autotp_size": 1}, {"autotp_size": 0}):
                raise ValueError(f"Of DeepSpeed, only ZeRO is supported. Remove {name!r} from its config.")

    def before_training(self, trainer: Trainer) -> None:
        """The arguments may have changed since they were made, as the default learning rate does for adapters."""
        if not trainer.is_deepspeed_enabled:
            return
        config = _config_of(trainer)
        _restore_auto(config.config, {"gradient_clipping": "auto"} | self._given)  # or it would pass by max_grad_norm
        config.mismatches.clear()
        config.trainer_config_process(trainer.args)
        if world_size() > local_processes():  # or it would make its folders on the first node alone
            config.config.setdefault("checkpoint", {})["use_node_local_storage"] = not has_one_disk(trainer.args)
        if config.get_value("zero_optimization.stage") == 1:  # or it has no hooks, by which gradients are put in order
            config.config["zero_optimization"]["contiguous_gradients"] = True
        if config.is_zero3():  # or save_model would write no model
            config.config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        for engine in filter(None, (trainer.deepspeed, self._for_inference.pop(trainer.model, None))):
            zero.release(engine.module)
            engine.destroy()
        trainer.accelerator.deepspeed_engine_wrapped = trainer.deepspeed = None
        trainer.accelerator._models.clear()
        trainer.model_wrapped = trainer.model
        vars(trainer.model).pop("_is_accelerate_prepared", None)
        _cast(trainer.model, config.dtype())

    def place(self, trainer: Trainer, models: Iterable[nn.Module | None]) -> None:
        """For models that have to run without learning. The stock way would rule out training afterwards."""
        for model in (one for one in models if one is not None and trainer.is_deepspeed_enabled):
            if zero.is_partitioned(model) and not zero.has_hooks(model):
                _cast(model, _config_of(trainer).dtype())
                self._for_inference[model] = zero.engine_for_inference(model, _config_of(trainer).config)
            elif model is trainer.model and trainer.deepspeed is None and not zero.is_partitioned(model):
                trainer._move_model_to_device(model, trainer.args.device)


def adapt_sharding(accelerator: Accelerator) -> None:
    if accelerator.is_fsdp2:
        offloads = isinstance(accelerator.state.fsdp_plugin.cpu_offload, fsdp.CPUOffloadPolicy)
        prepare = partial(_with_shared_weights_together, accelerator._prepare_fsdp2)
        accelerator._prepare_fsdp2 = partial(with_4_bits_sharded, prepare, offloads)


def name_of_engine(trainer: Trainer) -> str | None:
    """All that has to stay the same for DeepSpeed to load a checkpoint."""
    if not trainer.is_deepspeed_enabled:
        return None
    return f"ZeRO-{_config_of(trainer).get_value('zero_optimization.stage', 0)} on {world_size()} processes"


@contextmanager
def saving_whole(trainer: Trainer) -> Iterator[None]:
    """The stock `save_model` writes nothing where FSDP's checkpoints are sharded, and needs DeepSpeed's engine."""
    with ExitStack() as stack:
        if plugin := getattr(trainer.accelerator.state, "fsdp_plugin", None):
            stack.enter_context(patched([Patch(plugin, "state_dict_type", fsdp.StateDictType.FULL_STATE_DICT)]))
        if trainer.is_deepspeed_enabled and trainer.deepspeed is None:
            stack.enter_context(patched([Patch(trainer, "is_deepspeed_enabled", False)]))
            stack.enter_context(zero.gathered(trainer.model))
        yield


def _with_shared_weights_together(prepare: Callable[..., Any], *objects: Any) -> Any:
    """FSDP refuses a weight that is in two units, where accelerate would put BERT's embeddings. Those get no unit."""
    holders, shard = defaultdict[torch.Tensor, set[nn.Module]](set), fsdp.fully_shard
    for module in (module for one in objects if isinstance(one, nn.Module) for module in one.modules()):
        for weight in module.parameters(recurse=False):
            holders[weight].add(module)
    sharing = [modules for modules in holders.values() if len(modules) > 1]
    sharded = set[nn.Module]()
    holders.clear()  # or the whole weights would outlive their sharding

    def shard_if_closed(unit: Any, **options: Any) -> Any:
        inside = {part for module in (unit if isinstance(unit, list) else [unit]) for part in module.modules()}
        if inside <= sharded or any(modules & inside and modules - inside for modules in sharing):
            return unit
        sharded.update(inside)
        return shard(unit, **options)

    with patched([Patch(fsdp, "fully_shard", shard_if_closed)]):
        return prepare(*objects)


def _config_of(trainer: Trainer) -> Any:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config


def _restore_auto(filled: dict[str, Any], given: dict[str, Any]) -> None:
    for name, value in given.items():
        if isinstance(value, dict) and name in filled:
            _restore_auto(filled[name], value)
        elif value == "auto":
            filled[name] = value


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """New weights, such as adapters. An engine casts none beside those that are partitioned already."""
    for weight in model.parameters() if zero.is_partitioned(model) else ():
        if weight.is_floating_point() and not hasattr(weight, "ds_id"):
            weight.data = weight.data.to(dtype)
