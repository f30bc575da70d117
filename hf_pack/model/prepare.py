"""Giving a model its runtime, and finding it again."""

from typing import Any, NoReturn

from transformers import PreTrainedModel

from hf_pack.core.example import Task, Traits
from hf_pack.core.pack import PackedIds
from hf_pack.model.forward import ANSWERS, Runtime
from hf_pack.model.inspection import DATA_PARALLEL, backbones, read_traits, takes_pack, unwrap
from hf_pack.model.verification.verify import Verification

_RUNTIME = "_hf_pack_runtime"


def runtime_of(model: Any) -> Runtime:
    """The runtime of an unwrapped model, which need not be installed as its forward."""
    if _RUNTIME not in vars(model):
        vars(model)[_RUNTIME] = Runtime(model)
    return vars(model)[_RUNTIME]


def prepare(model: Any) -> Traits:
    """Makes `model` accept packs. Does nothing the second time."""
    traits, model = read_traits(model), unwrap(model)
    if traits.task is Task.FEATURES:
        raise ValueError(
            f"{type(model).__name__} has no head, so there is nothing to train. Load it with an AutoModelFor... class, "
            "or use it inside a module of your own through encode_pack."
        )
    if traits.task is not Task.CUSTOM and not _answers_with_runtime(model):
        model.forward = vars(model)[_RUNTIME] = Runtime(model)  # a new one: the present forward may call an old one
        if isinstance(model, PreTrainedModel) and model.base_model is not model:
            model.base_model.register_forward_pre_hook(_refuse_stray_pack, with_kwargs=True)
    vars(model)["_replicate_for_data_parallel"] = _refuse_data_parallel
    return traits


def verify_packing(model: Any) -> Verification:
    """Runs a tiny pack and its examples alone, on this model and device, and reports how packs will be run.

    For a custom module, the report is that of its least packable backbone.
    """
    reports = []
    for runtime in runtimes_in(model):
        runtime.forget()
        announces, runtime.announces = runtime.announces, False
        try:
            reports.append(runtime.verified(next(runtime.model.parameters()).device)[1])
        finally:
            runtime.announces = announces
    return weakest(reports)


def weakest(reports: list[Verification]) -> Verification:
    return min(reports, key=lambda report: (report.exact, report.packed))


def runtimes_in(model: Any) -> list[Runtime]:
    """The model's own, or for a custom module those of its backbones."""
    model = unwrap(model)
    parts = backbones(model) if takes_pack(model) else [model]
    if not parts:
        raise ValueError(f"{type(model).__name__} takes a pack but holds no transformers model to run it through.")
    return [runtime_of(part) for part in parts]


def _answers_with_runtime(model: Any) -> bool:
    forward = vars(model).get("forward")
    while forward is not None and not (isinstance(forward, Runtime) or hasattr(forward, ANSWERS)):
        forward = getattr(forward, "__wrapped__", None)  # accelerate wraps it for mixed precision
    return forward is not None


def _refuse_stray_pack(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if "pack" in kwargs or isinstance(args[0] if args else kwargs.get("input_ids"), PackedIds):
        raise RuntimeError(
            f"A pack reached {type(module).__name__} directly, where its examples would mix. Call the whole model or "
            "encode_pack; and if a library replaces model.forward, create the collator afterwards. With "
            "use_liger_kernel, set liger_kernel_config={'fused_linear_cross_entropy': False}."
        )


def _refuse_data_parallel() -> NoReturn:
    raise ValueError(DATA_PARALLEL)
