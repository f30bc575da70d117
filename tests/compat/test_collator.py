"""The collator's output, and a stock Trainer script in which it is the only change."""

import copy
import inspect
import pickle
import textwrap

import numpy as np
import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import PromptTuningConfig, get_peft_model
from reference import assert_equal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Trainer

from hf_pack import DataCollatorForPacking


def collate(features, head="causal", family="llama", **options):
    batch = DataCollatorForPacking(model=tiny.model(family, head), **options)(features)
    return {name: value.tolist() for name, value in batch.items() if name != "pack"}


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda ids: torch.tensor([ids])])
def test_two_documents_make_one_row(kind):
    assert collate([{"input_ids": kind([11, 12, 13])}, {"input_ids": kind([21, 22]), "labels": kind([21, 22])}]) == {
        "input_ids": [[11, 12, 13, 21, 22]],
        "sequence_id": [[0, 0, 0, 1, 1]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "labels": [[-100, 12, 13, -100, 22]],
    }


def test_eos_is_a_target_when_it_is_also_the_pad_token():
    collator = DataCollatorForPacking(model=tiny.model(pad_token_id=2), pad_to_multiple_of=8)
    batch = collator([{"input_ids": [5, 6, 2]}, {"input_ids": [7, 2]}])
    assert batch["input_ids"].tolist() == [[5, 6, 2, 7, 2, 2, 2, 2]]
    assert batch["labels"].tolist() == [[-100, 6, 2, -100, 2, -100, -100, -100]]
    assert batch["sequence_id"].tolist() == [[0, 0, 0, 1, 1, -1, -1, -1]]


def test_padding_that_examples_bring_is_removed():
    features = [
        {"input_ids": [5, 6, 1], "attention_mask": [1, 1, 0]},
        {"input_ids": [1, 7, 8], "attention_mask": [0, 1, 1]},
    ]
    assert collate(features)["labels"] == [[-100, 6, -100, 8]]


@pytest.mark.parametrize("head", ["masked", "token"])
def test_an_encoder_keeps_its_first_label(head):
    features = [{"input_ids": [10, 11], "labels": [1, 0]}, {"input_ids": [20], "labels": [1]}]
    batch = collate(features, head, "roberta")
    assert (batch["labels"], batch["position_ids"]) == ([[1, 0, 1]], [[2, 3, 2]])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, records):
        self.records = records

    def __iter__(self):
        return iter(self.records)


def train_stock(model, collator, data, kind=Trainer, **options):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2} | options
    trainer = kind(model, reference.stock_arguments(train_sampling_strategy="sequential", **options), collator, data)
    trainer.train()
    return trainer


EXAMPLES = tiny.examples((3, 5, 8, 1, 10, 7, 4, 6))


def expected_weights(model):
    stock = copy.deepcopy(model)
    reference.descend(stock, reference.chunks(EXAMPLES, 4))
    return reference.weights(stock)


@pytest.mark.parametrize(
    ("container", "attention", "use_cache"),
    [(list, "eager", True), (Dataset.from_list, "sdpa", False), (Stream, "sdpa", True)],
)
def test_a_stock_trainer_learns_what_the_examples_teach_alone(container, attention, use_cache):
    model = tiny.model("mistral", attention=attention)
    wanted = expected_weights(model)
    records = [example | {"attention_mask": [1] * len(example["input_ids"]), "note": "spare"} for example in EXAMPLES]
    trainer = train_stock(
        model,
        DataCollatorForPacking(model=model),
        container(records),
        use_cache=use_cache,
        per_device_eval_batch_size=8,
    )
    assert_equal(reference.weights(model), wanted)
    assert trainer.evaluate(container(records))["eval_loss"] == pytest.approx(
        reference.mean_loss(model, EXAMPLES).item(), rel=1e-5
    )


@pytest.mark.parametrize(("column", "container"), [("completion_mask", list), ("assistant_masks", Dataset.from_list)])
def test_target_masks_survive_the_stock_trainers_removal_of_columns(column, container):
    model = tiny.with_lora(tiny.model("gpt2", num_hidden_layers=1))
    wanted = expected_weights(model)
    records = [
        {"input_ids": example["input_ids"], column: [int(label != -100) for label in example["labels"]]}
        for example in EXAMPLES
    ]
    train_stock(model, DataCollatorForPacking(model=model), container(records))
    assert_equal(reference.weights(model), wanted)


def test_adapters_may_be_added_after_the_collator():
    wanted, base = expected_weights(tiny.with_lora(tiny.model())), tiny.model()
    collator = DataCollatorForPacking(model=base)
    model = tiny.with_lora(base)
    train_stock(model, collator, EXAMPLES, gradient_checkpointing=True)
    assert_equal(reference.weights(model), wanted)


@pytest.mark.parametrize(
    "read",
    [
        lambda model, inputs: model(**inputs).logits,
        lambda model, inputs: model(**inputs).get("logits"),
        lambda model, inputs: model(**inputs)[1],
        lambda model, inputs: model(**{name: value for name, value in inputs.items() if name != "labels"})["logits"],
        lambda model, inputs: model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits,
    ],
)
def test_a_scripts_own_loss_can_read_the_logits(read):
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return (
                F.cross_entropy(read(model, inputs)[0, :-1], inputs["labels"][0, 1:], reduction="sum")
                / num_items_in_batch
            )

    model = tiny.model()
    wanted = expected_weights(model)
    train_stock(model, DataCollatorForPacking(model=model), EXAMPLES, OwnLoss)
    assert_equal(reference.weights(model), wanted)


def test_a_pasted_copy_of_the_evaluation_loop_gets_a_row_for_each_example():
    pasted = dict(vars(inspect.getmodule(Trainer)))
    exec(textwrap.dedent(inspect.getsource(Trainer.evaluation_loop)), pasted)
    kind = type("Pasted", (Trainer,), {"evaluation_loop": pasted["evaluation_loop"]})
    model, examples = tiny.model("bert", "token"), tiny.examples(head="token")
    args = reference.stock_arguments(per_device_eval_batch_size=4)
    output = kind(model, args, DataCollatorForPacking(model=model)).predict(examples)
    assert output.predictions.shape == (6, 10, 2)
    for example, logits, labels in zip(examples, output.predictions, output.label_ids, strict=True):
        wanted = reference.alone(model, example, "token")[0].detach().numpy()
        assert_equal((logits[: len(wanted)], labels[: len(wanted)].tolist()), (wanted, example["labels"]))


def test_a_loop_outside_the_trainer_gets_rows_from_its_prediction_step():
    model, examples = tiny.model("bert", "token"), tiny.examples(head="token")
    trainer = Trainer(model, reference.stock_arguments(), DataCollatorForPacking(model=model))
    for batch in trainer.get_eval_dataloader(examples):
        logits = trainer.prediction_step(model, batch, False)[1]
    assert_equal(logits[4], reference.alone(model, examples[4], "token")[0])


def test_labels_that_a_script_edits_are_the_ones_trained_on():
    model = tiny.model()
    batch = DataCollatorForPacking(model=model)(EXAMPLES)
    loss = model(**batch | {"labels": batch["input_ids"].clone()}).loss
    assert_equal(loss, reference.mean_loss(model, [{"input_ids": example["input_ids"]} for example in EXAMPLES]))


def test_the_collator_pickles_into_workers_without_the_model():
    model = tiny.model()
    wanted, collator = expected_weights(model), DataCollatorForPacking(model=model)
    assert len(pickled := pickle.dumps(collator)) < 2000
    train_stock(model, pickle.loads(pickled), EXAMPLES, dataloader_num_workers=1)
    assert_equal(reference.weights(model), wanted)


def test_calls_without_a_pack_behave_as_before(tmp_path):
    model = tiny.model("mistral", attention="sdpa").eval()
    stock, collator = copy.deepcopy(model), DataCollatorForPacking(model=model)
    model(**collator(EXAMPLES)).loss.backward()
    padded = {"input_ids": torch.tensor([[1, 1, 5, 6, 7, 8, 9], [4, 5, 6, 7, 8, 9, 10]])}
    padded["attention_mask"] = padded["input_ids"].ne(1).long()
    assert torch.equal(model(**padded).logits, stock(**padded).logits)
    assert torch.equal(model.generate(**padded, max_new_tokens=5), stock.generate(**padded, max_new_tokens=5))
    model.save_pretrained(tmp_path)
    assert "hf_pack" not in (tmp_path / "config.json").read_text()
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(**padded).logits, stock(**padded).logits)


def test_a_copy_of_a_prepared_model_uses_its_own_weights():
    model = tiny.model()
    batch = DataCollatorForPacking(model=model)(EXAMPLES)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.lm_head.weight.data.zero_()
        assert twin(**batch).loss.item() == pytest.approx(np.log(tiny.VOCAB))
    assert model(**batch).loss.item() != pytest.approx(np.log(tiny.VOCAB))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("bf16", [False, True])
def test_training_never_holds_the_whole_packs_logits(bf16):
    model = tiny.with_lora(tiny.model(vocab_size=2000, num_hidden_layers=1))
    data = [{"input_ids": example["input_ids"]} for example in tiny.examples([50] * 8)]
    with LargestTensor() as largest:
        train_stock(
            model,
            DataCollatorForPacking(model=model, logits_chunk_tokens=50),
            data,
            per_device_train_batch_size=8,
            max_steps=1,
            bf16=bf16,
        )
    assert 49 * 2000 <= largest.size <= 50 * 2000


@pytest.mark.parametrize(("family", "head"), [("mistral", "causal"), ("modernbert", "masked"), ("t5", "seq2seq")])
def test_no_mask_or_bias_spans_the_pack(family, head):
    model = tiny.model(family, head)
    batch = DataCollatorForPacking(model=model)([{"input_ids": [5] * 20, "labels": [6] * 20}] * 100)
    with LargestTensor() as largest:
        model(**batch).loss.backward()
    assert largest.size < 2000 * 2000 / 10


@pytest.mark.parametrize(("lora", "matmuls"), [(True, 2), (False, 3)])
def test_the_head_is_applied_once_and_only_to_targets(lora, matmuls):
    model = tiny.model(vocab_size=50_000, num_hidden_layers=1)
    model = tiny.with_lora(model) if lora else model
    batch = DataCollatorForPacking(model=model, logits_chunk_tokens=16)(tiny.examples([20] * 2))
    model(**batch)
    with FlopCounterMode(display=False) as counter, torch.backends.mkldnn.flags(enabled=False):
        model(**batch).loss.backward()
    assert counter.get_total_flops() / (2 * batch["pack"].targets * 32 * 50_000) == pytest.approx(matmuls, abs=0.1)


def test_many_short_examples_share_attention_calls(monkeypatch):
    model = tiny.model("bert", "sequence")
    batch = DataCollatorForPacking(model=model)(
        tiny.examples(np.random.default_rng(0).integers(4, 40, 200), "sequence")
    )
    model(**batch)
    calls, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *args, **kwargs: calls.append(1) or attend(*args, **kwargs)
    )
    model(**batch)
    assert 2 <= len(calls) <= 4


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([], "batch is empty"),
        ([{"input_ids": [5]}, {"input_ids": []}], "Example 1: input_ids is empty. Remove"),
        ([{"input_ids": [5, 6], "labels": [5]}], "labels has length 1 but input_ids has length 2"),
        ([{"input_ids": [5, 96]}], "token id 96 is outside the model's vocabulary of 96.*resize_token_embeddings"),
        ([{"input_ids": [5, 6], "labels": [5, -1]}], "label -1 is outside"),
        ([{"input_ids": [5], "pixel_values": [0.5]}], "'pixel_values' cannot be packed.*AutoModelForImageTextToText"),
        ([{"text": "hello"}], "no input_ids.*Tokenise"),
    ],
)
def test_bad_examples_are_named(features, message):
    with pytest.raises(ValueError, match=message):
        collate(features)


def test_a_vocabulary_that_grows_later_is_noticed():
    model = tiny.model()
    collator = DataCollatorForPacking(model=model)
    model.resize_token_embeddings(100)
    assert model(**collator([{"input_ids": [5, 99]}])).logits.shape == (1, 2, 100)


def test_prompt_tuning_is_refused_whenever_it_is_added():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prompt tuning.*Use LoRA"):
        DataCollatorForPacking(model=get_peft_model(tiny.model(), config))
    batch = DataCollatorForPacking(model=(model := tiny.model()))(EXAMPLES)
    with pytest.raises(ValueError, match="prompt tuning.*Use LoRA"):
        get_peft_model(model, config)(**batch)


def test_data_parallel_is_refused():
    with pytest.raises(ValueError, match="DataParallel.*accelerate launch"):
        DataCollatorForPacking(model=torch.nn.DataParallel(tiny.model()))
    DataCollatorForPacking(model=(model := tiny.model()))
    with pytest.raises(ValueError, match="DataParallel.*accelerate launch"):
        model._replicate_for_data_parallel()  # what DataParallel calls for each GPU


def test_a_pack_cannot_slip_past_a_replaced_forward():
    batch = DataCollatorForPacking(model=(model := tiny.model()))(EXAMPLES)
    del model.forward
    with pytest.raises(RuntimeError, match="examples would mix"):
        model(**batch)


def test_an_input_that_a_pack_cannot_carry_is_refused():
    with pytest.raises(ValueError, match="reads the column 'global_attention_mask'"):
        collate([{"input_ids": [5], "labels": [5], "global_attention_mask": [1]}], "masked", "longformer")


def test_the_first_step_under_autocast_has_every_gradient():
    batch = DataCollatorForPacking(model=(model := tiny.model()))(EXAMPLES)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    assert all(grad.any() for grad in reference.gradients(model, loss).values())


def test_a_stock_trainers_label_smoothing_works_for_an_encoder_decoder():
    model, examples = tiny.model("t5", "seq2seq"), tiny.examples(head="seq2seq")
    stock, options = (
        copy.deepcopy(model),
        {"per_device_train_batch_size": 3, "max_steps": 1, "label_smoothing_factor": 0.1},
    )
    train_stock(model, DataCollatorForPacking(model=model), examples, **options)
    reference.descend(stock, [examples], "seq2seq", smoothing=0.1)
    assert_equal(reference.weights(model), reference.weights(stock))


def test_a_forward_that_wraps_ours_can_be_prepared_again():
    DataCollatorForPacking(model=(model := tiny.model()))
    model.forward = lambda input_ids, inner=model.forward, **kwargs: inner(input_ids, **kwargs)
    DataCollatorForPacking(model=model)
    assert model(torch.tensor([[5, 6]])).logits.shape == (1, 2, tiny.VOCAB)
