"""`enable_packing`: padded batches in and out, with the results of each example alone."""

import copy
import pickle

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from reference import assert_equal
from torch import nn

from compat.test_collator import LargestTensor
from hf_pack import disable_packing, enable_packing


def pad(examples, side="right", head="causal"):
    def padded(name, value, side):
        rows = [torch.tensor(example[name]) for example in examples]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    batch = {"input_ids": padded("input_ids", tiny.PAD, side)}
    batch["attention_mask"] = (padded("input_ids", -1, side) >= 0).long()
    if head == "sequence":
        return batch | {"labels": torch.tensor([example["labels"] for example in examples])}
    return batch | {"labels": padded("labels", -100, "right" if head == "seq2seq" else side)}


def tokens_computed(model):
    seen = []
    embeddings = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model
    embeddings.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    return seen


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("llama", "causal"),
        ("gpt2", "causal"),
        ("opt", "causal"),
        ("gemma2", "causal"),
        ("bloom", "causal"),
        ("lfm2", "causal"),
        ("roberta", "masked"),
        ("bert", "token"),
        ("bert", "sequence"),
        ("distilbert", "sequence"),
        ("llama", "sequence"),
        ("t5", "seq2seq"),
        ("bart", "seq2seq"),
    ],
)
@pytest.mark.filterwarnings("error:hf_pack")
def test_a_padded_batch_gives_what_its_examples_give_alone(family, head, side):
    model, examples = tiny.model(family, head).train(), tiny.examples(head=head)
    stock, batch, seen = copy.deepcopy(model), pad(examples, side, head), tokens_computed(model)
    output, wanted = enable_packing(model)(**batch), reference.mean_loss(stock, examples, head)
    assert_equal(output.loss, wanted)
    assert_equal(reference.gradients(model, output.loss), reference.gradients(stock, wanted))
    seen.clear()
    with torch.no_grad():
        logits = model(**batch).logits
    real = batch["labels"] != -100 if head == "seq2seq" else batch["attention_mask"].bool()
    assert_equal(logits if head == "sequence" else logits[real][None], reference.all_logits(stock, examples, head))
    assert seen[0] < 40 < batch["input_ids"].numel()


@pytest.mark.parametrize("lora", ["before", "after"])
def test_adapters_checkpointing_and_shared_prefixes(lora):
    examples = [{name: [*range(10, 30), *ids] for name, ids in example.items()} for example in tiny.examples()]
    model = (
        enable_packing(tiny.with_lora(tiny.model()))
        if lora == "before"
        else tiny.with_lora(enable_packing(tiny.model()))
    )
    model.train().gradient_checkpointing_enable()
    stock, seen = tiny.with_lora(tiny.model()), tokens_computed(model)
    loss = model(**pad(examples)).loss
    assert_equal(reference.gradients(model, loss), reference.gradients(stock, reference.mean_loss(stock, examples)))
    assert seen[-1] == 20 + 34


def test_an_encoder_shares_no_prefix():
    examples = [
        {name: [*range(10, 30), *ids] for name, ids in example.items()} for example in tiny.examples(head="masked")
    ]
    model, batch = tiny.model("bert", "masked").bfloat16(), pad(examples, head="masked")
    seen = tokens_computed(enable_packing(model))
    model.bert(batch["input_ids"], batch["attention_mask"])
    assert seen[-1] == 6 * 20 + 34


def test_the_head_is_chunked_until_somebody_reads_the_logits():
    model, examples = enable_packing(tiny.with_lora(tiny.model(vocab_size=50_000))), tiny.examples([100, 60, 90] * 2)
    batch, heads = pad(examples), []
    model(**batch)
    with LargestTensor() as largest:
        model(**batch).loss.backward()
    assert largest.size <= 170 * 50_000
    assert_equal(model(**batch).logits[1, :60], reference.alone(model, examples[1])[0], 1e-4)
    model.get_output_embeddings().register_forward_hook(lambda *call: heads.append(call[2].shape[:2]))
    assert model(**batch).logits.requires_grad and heads == [(6, 100)]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda batch: {"attention_mask": batch["attention_mask"] * (torch.arange(10) != 1)}, "more than padding"),
        (lambda batch: {"labels": batch["input_ids"]}, "targets of padding"),
        (lambda batch: {"position_ids": torch.arange(10).flip(0)[None]}, "position_ids of its own"),
        (lambda batch: {"output_attentions": True}, "output_attentions"),
    ],
)
def test_what_is_more_than_padding_takes_the_stock_path_and_says_so(change, why):
    batch = pad(tiny.examples())
    batch |= change(batch)
    with pytest.warns(UserWarning, match=why):
        output = enable_packing(tiny.model())(**batch)
    wanted = tiny.model()(**batch)
    assert_equal((output.loss, output.logits), (wanted.loss, wanted.logits))


def test_generation_and_a_hand_written_decoding_loop_are_unchanged():
    model, stock, batch = enable_packing(tiny.model()).eval(), tiny.model().eval(), pad(tiny.examples(), "left")
    del batch["labels"]
    assert torch.equal(model.generate(**batch, max_new_tokens=4), stock.generate(**batch, max_new_tokens=4))
    name, mask = list(stock(**batch))[1], F.pad(batch["attention_mask"], (0, 1), value=1)
    steps = [net(torch.full((6, 1), 5), mask, **{name: net(**batch)[name]}).logits for net in (model, stock)]
    assert_equal(*steps)


class Pooler(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.encoder, self.head, self.masks = tiny.model("bert", "base"), nn.Linear(32, 1), masks

    def forward(self, batch):
        output = self.encoder(batch["input_ids"], batch["attention_mask"], output_hidden_states=True)
        states = output.last_hidden_state + output.hidden_states[1]
        pooled = (states * batch["attention_mask"][..., None] if self.masks else states).mean(1)
        return {"scores": self.head(pooled + output.pooler_output), "tokens": states}


@pytest.mark.parametrize("masks", [True, False])
def test_a_head_of_ones_own_gives_what_it_gave(masks, recwarn):
    stock, batch = copy.deepcopy(model := Pooler(masks)), pad(tiny.examples())
    seen = tokens_computed(enable_packing(model).encoder)
    assert_equal(*(reference.gradients(net, net(batch)["scores"].square().sum()) for net in (model, stock)))
    assert seen[-1] == (34 if masks else 60) and masks != any(
        "depend on" in str(warning.message) for warning in recwarn
    )


def test_a_head_that_starts_at_zero_is_tried_off_zero():
    nn.init.zeros_((model := Pooler(masks=False)).head.weight)
    model.forward = lambda batch: Pooler.forward(model, batch)["scores"]
    with pytest.warns(UserWarning, match="depend on the hidden states of padding"):
        enable_packing(model)(pad(tiny.examples()))


@pytest.mark.parametrize("how", ["forward", "loss_function"])
def test_a_loss_that_a_script_puts_on_the_model_is_kept(how):
    def per_example(logits, labels, **_):
        return sum(F.cross_entropy(row[:-1], wanted[1:]) for row, wanted in zip(logits, labels, strict=True))

    model, batch = tiny.model(), pad(tiny.examples((3, 9, 5)))
    wanted = per_example(model(**batch).logits, batch["labels"])
    if how == "forward":
        model.forward = lambda labels, stock=model.forward, **inputs: {
            "loss": per_example(stock(**inputs).logits, labels)
        }
    enable_packing(model)(**batch)
    if how == "loss_function":
        model.loss_function = per_example
    assert_equal(model(**batch)["loss"], wanted)


def test_a_hook_that_is_added_later_and_edits_is_applied_to_each_example():
    def steer(module, inputs, output):
        output[:, -1] += 1

    model, stock, examples = enable_packing(tiny.model()).eval(), tiny.model(), tiny.examples()
    with torch.no_grad():
        model(**(batch := pad(examples, "left")))
        for net in (model, stock):
            net.model.layers[0].mlp.register_forward_hook(steer)
        assert_equal(model(**batch).logits[batch["attention_mask"] > 0][None], reference.all_logits(stock, examples))


def test_equal_rows_draw_their_own_dropout_and_take_their_own_adapters():
    model = enable_packing(tiny.with_lora(tiny.model(), lora_dropout=0.3)).train()
    first, second = model(ids := torch.arange(10, 30).repeat(2, 1)).logits
    assert not torch.isclose(first[0], second[0]).all()
    with pytest.warns(UserWarning, match="adapter_names"):
        logits = model.eval()(ids, adapter_names=["default", "__base__"]).logits
    assert_equal(logits[1], tiny.model()(ids).logits[1])


@pytest.mark.parametrize("trained", [True, False])
def test_a_loss_that_reads_padding_from_outside_is_stopped(trained):
    model, batch = enable_packing(tiny.model("bert", "base").requires_grad_(trained)), pad(tiny.examples())
    with pytest.raises(RuntimeError, match="depends on hidden states at padded positions"):
        model(batch["input_ids"], batch["attention_mask"]).last_hidden_state.square().mean().backward()


def test_it_can_be_undone_copied_and_saved(tmp_path):
    model, batch = enable_packing(enable_packing(tiny.model())), pad(tiny.examples())
    wanted = model(**batch).loss
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.norm.weight.data.zero_()
        assert twin(**batch).loss != wanted == model(**batch).loss
    model.save_pretrained(tmp_path)
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).loss, wanted)
    assert not any("forward" in vars(module) for module in disable_packing(model).modules())
    with pytest.raises(ValueError, match="holds no transformers model"):
        enable_packing(nn.Linear(2, 2))
