"""`generate` under `enable_packing`: the same texts, with what the prompts have in common computed once."""

import copy

import pytest
import reference
import tiny
import torch
from reference import assert_equal

from compat.test_padded import pad
from hf_pack import enable_packing

BEGINNING = list(range(20, 40))
PROMPTS = [[*BEGINNING, 7, 8, 9], [*BEGINNING, 5], [*BEGINNING, 7, 8, 9], [50, 51], [*BEGINNING, 5]]
BATCH = pad([{"input_ids": ids, "labels": ids} for ids in PROMPTS], "left")
del BATCH["labels"]
PACKED, DISTINCT = 23 + 1 + 2, 3 * 23


def generated(model, **options):
    torch.manual_seed(0)
    output = model.generate(**BATCH, max_new_tokens=5, return_dict_in_generate=True, output_logits=True, **options)
    return output.sequences, output.logits


@pytest.mark.parametrize(
    ("family", "computed"),
    [("llama", PACKED), ("gemma2", PACKED), ("gpt2", PACKED), ("qwen3_5_text", DISTINCT), ("bloom", DISTINCT)],
)
def test_texts_and_scores_are_those_of_the_stock_model(family, computed):
    stock, seen = tiny.model(family).eval(), []
    reference.watch_ids(model := enable_packing(copy.deepcopy(stock)), lambda ids: seen.append(ids.numel()))
    for options in ({"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}, {}):
        assert_equal(generated(model, **options), generated(stock, **options), 1e-4)
    assert seen[-5:] == [computed, *[len(PROMPTS)] * 4]


@pytest.mark.parametrize("way", ["hook", "forward"])
def test_steering_the_last_position_steers_every_prompt_whenever_it_begins(way):
    def steered(model):
        def steer(output):
            output[:, -1] += strength
            return output

        mlp, strength = model.model.layers[0].mlp, 0
        mlp.register_forward_hook(lambda *call: steer(call[2]) if way == "hook" else None)
        before, strength, forward = generated(model), 3, mlp.forward
        if way == "forward":
            mlp.forward = lambda states: steer(forward(states))
        assert not torch.equal((after := generated(model))[0], before[0])
        return after

    assert_equal(steered(enable_packing(tiny.model().eval())), steered(tiny.model().eval()), 1e-4)


def test_an_adapter_for_each_row_and_right_padding_are_as_in_the_stock_model():
    def texts(change):
        model = tiny.with_lora(change(tiny.model()), task_type="CAUSAL_LM").eval()
        right = pad([{"input_ids": ids, "labels": ids} for ids in PROMPTS])
        del right["labels"]
        names = ["default", "default", "__base__", "default", "__base__"]
        return generated(model, adapter_names=names), model.generate(**right, max_new_tokens=3)

    assert_equal(texts(enable_packing), texts(lambda model: model), 1e-4)


@torch.no_grad()
def test_a_decoding_loop_without_positions_counts_the_padding_as_it_did():
    def steps(model):
        cache, mask = tiny.transformers.DynamicCache(config=model.config), BATCH["attention_mask"]
        model(**BATCH, past_key_values=cache)
        return model(torch.full((5, 1), 6), torch.cat([mask, mask[:, -1:]], 1), past_key_values=cache).logits

    assert_equal(steps(enable_packing(tiny.model().eval())), steps(tiny.model().eval()))
