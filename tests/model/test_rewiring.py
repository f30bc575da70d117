"""A model's rewiring is worked out once, and anew whenever the model has changed."""

import copy
import pickle

import pytest
import reference
import tiny
import torch
from reference import assert_equal
from transformers.models.llama import modeling_llama as llama

from hf_pack import DataCollatorForPacking


@pytest.mark.parametrize(
    ("family", "head", "checkpointing"),
    [
        ("llama", "causal", False),
        ("llama", "causal", True),
        ("bert", "sequence", True),
        ("bloom", "causal", True),
        ("t5", "seq2seq", True),
    ],
)
def test_a_later_pass_walks_no_modules(family, head, checkpointing, monkeypatch):
    model = tiny.with_lora(tiny.model(family, head)).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    collator, walks = DataCollatorForPacking(model=model, logits_chunk_tokens=3), []
    model(**collator(tiny.examples(head=head))).loss.backward()
    for name in ("named_modules", "named_children"):

        def counted(*args, walk=getattr(torch.nn.Module, name), **kwargs):  # noqa: B008
            for item in walk(*args, **kwargs):
                walks.append(item)
                yield item

        monkeypatch.setattr(torch.nn.Module, name, counted)
    model(**collator(tiny.examples((9, 4, 20), head))).loss.backward()
    assert len(walks) < 20  # to the first parameter, which says what precision the model is in


class Doubling(llama.LlamaMLP):
    def forward(self, x):
        return 2 * super().forward(x)


def doubled(forward):
    return lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def add_a_layer(base, _):
    base.model.layers.append(copy.deepcopy(base.model.layers[0]))
    base.config.num_hidden_layers += 1


def double(module):
    module.forward = doubled(module.forward)


CHANGES = {
    "forward": lambda base, _: double(base.model.layers[1].mlp),
    "final forward": lambda base, _: double(base.model.norm),
    "layer forward": lambda base, _: double(base.model.layers[0]),
    "adapter forward": lambda base, _: double(base.model.layers[0].mlp.up_proj.lora_B.default),
    "class": lambda base, _: setattr(base.model.layers[1].mlp, "__class__", Doubling),
    "class forward": lambda _, patch: patch.setattr(llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
    "rotation": lambda _, patch: patch.setattr(llama, "rotate_half", lambda x: x.flip(-1)),
    "hook": lambda base, _: base.model.layers[0].mlp.down_proj.register_forward_hook(lambda *call: 2 * call[2]),
    "module": lambda base, _: setattr(base.model.layers[0], "self_attn", copy.deepcopy(base.model.layers[1].self_attn)),
    "layer": add_a_layer,
    "scale": lambda base, _: base.model.layers[0].mlp.up_proj.scaling.update(default=5.0),
    "checkpointing": lambda base, _: base.gradient_checkpointing_enable({"use_reentrant": True}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_passes_takes_effect(change, monkeypatch):
    model, examples = tiny.with_lora(tiny.model(use_cache=False)).train(), tiny.examples()
    batch = DataCollatorForPacking(model=model)(examples)
    before = model(**batch).loss
    CHANGES[change](model.get_base_model(), monkeypatch)
    loss, wanted = model(**batch).loss, reference.mean_loss(model, examples)
    assert_equal(reference.gradients(model, loss), reference.gradients(model, wanted))
    assert torch.isclose(loss, before) == (change == "checkpointing")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_wired_by_itself(duplicate):
    model, examples = tiny.model(), tiny.examples()
    batch = DataCollatorForPacking(model=model)(examples)
    model(**batch)
    twin = duplicate(model)
    twin.model.layers[0].mlp.up_proj.weight.data *= 3
    assert_equal(twin(**batch).loss, reference.mean_loss(twin, examples))
