"""Whether a model's loss is the usual one of its task, so that a pack may compute it in the model's place.

For a library's code, comparing the two values shows that. For a user's it does not: the probe may lack the one token,
length or step at which they differ. So a function of the user's that handles the labels or the loss has to show it:

- Given labels, it runs the operators that it runs without them, and besides only rearranges and casts.
- It reads the token ids only to embed them or to find padding.
- One plain loss is taken of the labels and the returned logits, and its result is the returned loss.
- From where it first touches them, it branches on nothing but the config, the mode and the stock arguments.

Whatever fails computes its loss itself, on padded batches. That is slower and never wrong.
"""

import dis
import re
import sys
from collections.abc import Sequence
from functools import cache
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils import ModelOutput

from hf_pack.core.example import IGNORE
from hf_pack.core.hooks import is_library, is_library_code
from hf_pack.core.modes import random_state_kept, version_of
from hf_pack.core.patches import Forward, Patch, patched
from hf_pack.model.families import decoder_inputs
from hf_pack.model.inputs import Call
from hf_pack.model.inspection import example_losses, inputs_of, loss_and_logits
from hf_pack.model.routing import coefficient_of, router_loss, routing_of
from hf_pack.model.verification.baseline import without_randomness

_LOSSES = (F.cross_entropy, F.mse_loss, F.binary_cross_entropy_with_logits)
_PLAIN_OPTIONS = {"reduction": "mean", "ignore_index": IGNORE, "label_smoothing": 0.0}  # any other has to be None
_WEIGHING_OPTIONS = {"weight", "pos_weight", "label_smoothing"}
# Operators, by name.
_MOVES = re.compile(
    r"view(_as)?|reshape(_as)?|flatten|(un)?squeeze|transpose|permute|contiguous|clone|to|type(_as)?|float|long|bool|pad"
)
_ON_A_MASK = re.compile(r"(__)?(eq|ne|invert)(__)?")
_WITHOUT_VALUES = re.compile(r"__get__|__len__|size|dim|numel|is_floating_point|tensor")
# As dotted names: what a condition may compare, and what it may test for truth, for None or for its type.
_FIXED = re.compile(r"self\.(config\..+|training|num_labels)|.+\.dtype|torch\.(long|int|float)\d*")
_STOCK = re.compile(
    r"labels|loss|num_items_in_batch|return_dict|output_(attentions|hidden_states|router_logits)|use_cache"
    r"|(decoder_)?(input_ids|inputs_embeds|attention_mask)|isinstance|hasattr|dict|tuple"
)
_Value = tuple[int, int]  # a tensor's id and version


def has_usual_loss(call: Call, patches: list[Patch]) -> bool:
    """`call` is the probe, and `patches` choose an attention with which its outputs are finite."""
    if "labels" not in call.parameters or call.traits.outputs is None or call.pack.examples[0].labels is None:
        return True
    if _was_given_a_loss(call.model) or (call.traits.has_decoder and "decoder_input_ids" not in call.parameters):
        return False
    patches = patches + without_randomness(call.model)
    output, trace = _traced(call, patches)
    if trace.weighs or trace.reads_ids or not _has_the_usual_value(call, output):
        return False
    if not trace.functions:
        return True
    evaluation = [Patch(module, "training", False) for module in call.model.modules()]
    return all(_adds_only_a_plain_loss(call, mode) for mode in (patches, patches + evaluation))


def may_have_own_loss(model: PreTrainedModel, forward: Forward) -> bool:
    """For a model that cannot be probed."""
    written_by_a_user = not (is_library_code(forward) and is_library_code(type(model).forward))
    return _was_given_a_loss(model) or (written_by_a_user and "labels" in inputs_of(model, forward))


def _was_given_a_loss(model: PreTrainedModel) -> bool:
    return vars(model).get("_loss_function") not in (None, *LOSS_MAPPING.values())


def _batch(call: Call) -> dict[str, torch.Tensor]:
    """The probe's longest examples, cut to one length."""
    traits, examples = call.traits, call.pack.examples[2:]
    if traits.pooled and traits.pad_id is None and isinstance(call.model, PreTrainedModel):
        examples = examples[:1]  # a decoder's classifier without a pad token refuses more
    ids = [example.input_ids[-min(map(len, call.pack.sequences[2:])) :] for example in examples]
    labels = [np.asarray(example.labels) for example in examples]
    if not traits.pooled:
        labels = [row[-min(map(len, labels)) :] for row in labels]
    columns = {"input_ids": np.stack(ids), "attention_mask": np.ones_like(ids), "labels": np.stack(labels)}
    batch = {name: torch.tensor(values, device=call.device) for name, values in columns.items()}
    if traits.has_decoder:
        batch["decoder_input_ids"] = decoder_inputs(call.model, batch["labels"])
    return batch


def _traced(call: Call, patches: list[Patch], labelled: bool = True) -> tuple[ModelOutput, "_Trace"]:
    trace = _Trace(inputs := _batch(call), call)
    if not labelled:
        del inputs["labels"]
    with patched(patches), random_state_kept(call.device), trace:
        return call.forward(**call.arguments(**inputs)), trace


def _has_the_usual_value(call: Call, output: ModelOutput) -> bool:
    traits = call.traits
    loss, logits = loss_and_logits(output)
    logits = logits.float()
    labels = _batch(call)["labels"].to(logits.device)
    if traits.pooled:
        usual = [example_losses(logits.reshape(len(labels), -1), labels, traits.problem_type).mean()]
    else:
        usual = [F.cross_entropy(logits.flatten(0, 1), labels.flatten())]
    if traits.causal:  # a few causal models leave the shift to the caller; a pack always shifts
        usual.append(F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
    tolerance = max(1e-4, 2 * torch.finfo(loss.dtype).eps)  # both come from the same logits
    loss = loss.float()
    if isinstance(auxiliary := getattr(output, "aux_loss", None), torch.Tensor):
        theirs = auxiliary.to(loss) * coefficient_of(call.model)
        if not _is_the_usual_router_loss(call, output, theirs):
            return False
        loss = loss - theirs
    return any(torch.isclose(loss.to(value.device), value, rtol=tolerance, atol=tolerance) for value in usual)


def _is_the_usual_router_loss(call: Call, output: ModelOutput, theirs: torch.Tensor) -> bool:
    """It is compared by itself, since its coefficient makes it too small to show in the whole loss."""
    try:
        routing = routing_of(call.model, output)
    except (IndexError, AttributeError, RuntimeError):  # its routers hand out something else
        return False
    if routing is None or len(routing) != output.logits.shape[:2].numel():
        return False
    ours = router_loss(routing.sum(0)).to(theirs) * coefficient_of(call.model)
    return bool(torch.isclose(ours, theirs, rtol=max(1e-4, 2 * torch.finfo(output.router_logits[0].dtype).eps), atol=0))


def _adds_only_a_plain_loss(call: Call, patches: list[Patch]) -> bool:
    output, trace = _traced(call, patches)
    unlabelled_output, unlabelled = _traced(call, patches, labelled=False)
    loss, logits = loss_and_logits(output)
    difference = (call.result(unlabelled_output) - logits).nan_to_num().float().norm()
    return (
        trace.losses == [(trace.source(logits), trace.labels, trace.source(loss))]
        and trace.operators == unlabelled.operators
        and bool(difference <= max(1e-4, 4 * torch.finfo(logits.dtype).eps) * logits.nan_to_num(0, 0, 0).float().norm())
        and all(_branches_are_fixed(code, holders) for code, holders in trace.functions.items())
        and _has_the_usual_value(call, output)
    )


class _Trace(TorchFunctionMode):
    """Follows tensors through rearranging and casting, and notes what else the user's code does."""

    def __init__(self, inputs: dict[str, torch.Tensor], call: Call) -> None:
        super().__init__()
        self._model, self._pad_id = call.model, call.traits.pad_id
        self._sources: dict[_Value, _Value] = {}
        self._in_an_operator = False
        self._alive = list(inputs.values())  # so that no id is used twice
        self.labels, self._mask = self.source(inputs["labels"]), self.source(inputs["attention_mask"])
        self.losses: list[tuple[_Value, ...]] = []  # the logits, labels and result of each plain one
        self.weighs = False  # some loss was given weights, which the probe's labels need not feel
        self._ids = self.source(inputs["input_ids"])
        self.reads_ids = False  # the model's own forward may treat some token differently, which the probe may lack
        self.operators: list[str] = []
        self.functions: dict[CodeType, set[str]] = {}  # the user's, with their variables that hold labels or loss

    def __enter__(self) -> "_Trace":
        self._profiler = sys.getprofile()
        sys.setprofile(self._note_function)
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(self._profiler if callable(self._profiler) else None)
        super().__exit__(*exception)

    def source(self, tensor: object) -> _Value:
        """The value that `tensor` is a rearrangement of. Changing a tensor in place makes it another value."""
        value = _value(tensor)
        return self._sources.get(value, value)

    def __torch_function__(self, func: Forward, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        moved = self._moved(name, args)
        caller = _caller()
        by_user = caller is not None and _is_a_users(caller)
        if moved is None and not by_user and args and self.source(args[0]) in [loss[-1] for loss in self.losses]:
            moved = self.source(args[0])  # a library adds a router's loss
        self._in_an_operator = True  # other modes, such as a counter of FLOPs, are no part of the model
        try:
            result = func(*args, **kwargs)
        finally:
            self._in_an_operator = False
        weighs = func in (*_LOSSES, F.nll_loss) and any(map(torch.is_tensor, kwargs.values()))
        self.weighs |= weighs
        if func in _LOSSES and not weighs and all(kwargs[key] in (None, _PLAIN_OPTIONS.get(key)) for key in kwargs):
            self.losses.append(tuple(map(self.source, (*args, result))))
            self._alive += [*args, result]
        elif moved is not None and isinstance(result, torch.Tensor):
            self._sources[_value(result)] = moved
            self._alive += [*args, result]
        elif by_user and not _WITHOUT_VALUES.fullmatch(name):
            self.operators.append(name)
            self.reads_ids |= self._looks_at_ids(name, args) and caller is not None and self._is_outermost(caller)
        return result

    def _looks_at_ids(self, name: str, args: Sequence[object]) -> bool:
        """Embedding them does not, nor does looking for padding, which a pack lacks."""
        finds_padding = _ON_A_MASK.fullmatch(name) and isinstance(args[-1], int) and args[-1] == self._pad_id
        return self._ids in map(self.source, args) and not (finds_padding or re.search("embedding|_like$|^new_", name))

    def _is_outermost(self, frame: FrameType) -> bool:
        """Not in the backbone, which a pack runs on the real ids."""
        code = frame.f_code
        return code.co_argcount > 0 and frame.f_locals.get(code.co_varnames[0]) is self._model

    def _moved(self, name: str, args: Sequence[object]) -> _Value | None:
        """The source of what an operator only rearranges. A pack has no padding, so its mask selects everything."""
        first, second, *_ = *map(self.source, args), None, None
        if name == "where":
            return second if first == self._mask else None
        if name in ("masked_fill", "__getitem__") and second == self._mask:
            return first
        if name == "__getitem__":
            return first if all(map(_only_shifts, args[1] if isinstance(args[1], tuple) else [args[1]])) else None
        on_the_mask = first == self._mask and _ON_A_MASK.fullmatch(name) and not any(map(torch.is_tensor, args[1:]))
        return first if on_the_mask or _MOVES.fullmatch(name) else None

    def _note_function(self, frame: FrameType, event: str, _: object) -> None:
        if self._in_an_operator or event not in ("call", "return") or not _is_a_users(frame):
            return
        followed = {self.labels, *(loss[-1] for loss in self.losses)}
        for name, variable in list(frame.f_locals.items()):
            if any(self.source(leaf) in followed for leaf in tree_leaves(variable)):
                self.functions.setdefault(frame.f_code, set()).add(name)


def _value(tensor: object) -> _Value:
    with torch._C.DisableTorchFunction():
        return id(tensor), version_of(tensor) if isinstance(tensor, torch.Tensor) else 0


def _only_shifts(index: object) -> bool:
    if isinstance(index, slice):
        return index.start in (None, 0, 1) and index.stop in (None, -1) and index.step is None
    return index is None or index is Ellipsis


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (
        frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame = frame.f_back
    return frame


def _is_a_users(frame: FrameType) -> bool:
    return _is_a_users_module(frame.f_globals.get("__name__", ""))


@cache
def _is_a_users_module(module: str) -> bool:
    return not (is_library(module) or module.partition(".")[0] in sys.stdlib_module_names)


def _branches_are_fixed(code: CodeType, holders: set[str]) -> bool:
    """`holders` are its variables that hold the labels or the loss. A branch that was not taken leaves no trace."""
    if any(isinstance(constant, tuple) and _WEIGHING_OPTIONS & set(constant) for constant in code.co_consts):
        return False  # such an option may be neutral only for now
    steps = list(dis.get_instructions(code))
    first_use = next((step.offset for step in steps if holders.intersection(_variables(step))), 0)
    for at, step in enumerate(steps):
        if not re.search("JUMP.*_IF_|FOR_ITER", step.opname) or max(step.offset, step.argval) <= first_use:
            continue
        if not _is_fixed(_last_expression(steps[:at]), holders):
            return False
    return True


def _is_fixed(condition: list[dis.Instruction], holders: set[str]) -> bool:
    names = set(_dotted_names(condition))
    comparisons: tuple[str, ...] = ("COMPARE", "BINARY", "CONTAINS")
    if names in ({"kwargs"}, {"kwargs.get"}):  # it asks for the arguments that it names
        names = {step.argval for step in condition if step.opname == "LOAD_CONST" and isinstance(step.argval, str)}
        comparisons = ("COMPARE",)
    compares = any(step.opname.startswith(comparisons) for step in condition)
    return all(
        _FIXED.fullmatch(name) or (not compares and (_STOCK.fullmatch(name) or name.removesuffix(".loss") in holders))
        for name in names
    )


def _last_expression(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Those at the end that leave one value on the stack."""
    start, pushed = len(steps), 0
    while start and pushed < 1:
        start -= 1
        pushed += dis.stack_effect(steps[start].opcode, steps[start].arg)
    return steps[start:]


def _dotted_names(steps: list[dis.Instruction]) -> list[str]:
    names: list[str] = []
    for step in steps:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and names:
            names[-1] += f".{step.argval}"
        else:
            names += _variables(step)
    return names


def _variables(step: dis.Instruction) -> list[str]:
    reads = re.search("LOAD_(FAST|DEREF|GLOBAL|NAME)", step.opname)
    return tree_leaves(step.argval) if reads else []
