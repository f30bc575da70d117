"""What scripts do around a pack gives the right result or an error, and nothing that was read once goes stale."""

import copy
import threading

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from compat.test_collator import Stream
from datasets import Dataset
from reference import assert_equal
from trainer.test_trainer import Recording, tagged

from hf_pack import DataCollatorForPacking, PackingTrainer, encode_pack

EXAMPLES = tiny.examples()


@pytest.mark.parametrize(
    "call",
    [
        lambda model, other, batch: other(**batch),
        lambda model, other, batch: other(batch["input_ids"].clone()),
        lambda model, other, batch: other(batch["input_ids"][:, :-1]),
        lambda model, other, batch: other(batch["input_ids"].int().chunk(1)[0]),
        lambda model, other, batch: model(batch["input_ids"][:, :-1]),
        lambda model, other, batch: model(inputs_embeds=torch.zeros(1, 34, 32), attention_mask=batch["attention_mask"]),
        lambda model, other, batch: model(inputs_embeds=model.get_input_embeddings()(batch["input_ids"])),
        lambda model, other, batch: model(inputs_embeds=model.get_input_embeddings().weight[batch["input_ids"]]),
    ],
)
def test_a_packs_ids_cannot_reach_a_model_without_their_boundaries(call):
    model, other = tiny.model(), tiny.model("gpt2")
    with pytest.raises(ValueError, match="examples would mix|not the row|cannot come with"):
        call(model, other, DataCollatorForPacking(model=model)(EXAMPLES))


def test_edited_ids_keep_their_boundaries_and_single_examples_are_plain():
    batch = DataCollatorForPacking(model=(model := tiny.model()))(EXAMPLES)
    ids = batch["input_ids"]
    edited = [{"input_ids": [max(token, 50) for token in example["input_ids"]]} for example in EXAMPLES]
    assert_equal(model(ids.clamp(min=50)).logits, reference.all_logits(model, edited))
    assert_equal(tiny.model()(ids[batch["sequence_id"] == 4][None]).logits, reference.all_logits(model, EXAMPLES[4:5]))
    assert model.get_input_embeddings()(ids.plain()).shape == (1, 34, 32)


def test_a_second_model_in_compute_loss_is_isolated_once_it_is_prepared():
    teacher, seen = tiny.model("gpt2"), []

    class Overriding(PackingTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            seen.append(teacher(**inputs).logits.detach())
            return F.mse_loss(model(**inputs).logits, seen[-1])

    trainer = reference.trainer(tiny.model(), EXAMPLES, kind=Overriding, **reference.in_order(6))
    with pytest.raises(ValueError, match=r"DataCollatorForPacking\(model=that_model\)"):
        trainer.train()
    DataCollatorForPacking(model=teacher)
    trainer.train()
    assert_equal(seen[-1], reference.all_logits(teacher, EXAMPLES))


def test_a_module_cannot_hand_its_flat_ids_to_a_backbone():
    class Careless(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = tiny.model("bert", "base"), tiny.model("bert", "base")

        def forward(self, pack, input_ids):
            return {
                "loss": F.mse_loss(encode_pack(self.student, pack).last_hidden_state, self.teacher(input_ids)[0][0])
            }

    with pytest.raises(RuntimeError, match="examples would mix"):
        reference.trainer(Careless(), [{"input_ids": example["input_ids"]} for example in EXAMPLES]).train()


def test_a_decoders_mask_is_refused_beside_a_pack():
    batch = DataCollatorForPacking(model=(model := tiny.model("t5", "seq2seq")))(tiny.examples(head="seq2seq"))
    assert_equal(model(**batch, decoder_attention_mask=torch.ones_like(batch["labels"])).loss, model(**batch).loss)
    with pytest.raises(ValueError, match="cannot be applied to a pack"):
        model(**batch, decoder_attention_mask=batch["labels"] % 2)


def test_a_hook_on_the_model_can_edit_its_loss():
    wanted, model = 2 * reference.mean_loss(tiny.model(), EXAMPLES).item(), tiny.model()
    model.register_forward_hook(
        lambda _, __, output: output.update(loss=2 * output["loss"]) if "loss" in output else None
    )
    assert reference.trainer(model, EXAMPLES).train().training_loss == pytest.approx(wanted, rel=1e-5)


def through_data(model):
    for parameter in filter(lambda parameter: parameter.grad is not None, model.parameters()):
        parameter.data -= 0.1 * parameter.grad


STEPS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 1e-5, fused=True).step(),
    "data": through_data,
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("lora", [False, True])
def test_logits_read_after_a_step_are_that_calls_or_an_error(step, lora):
    model = tiny.with_lora(tiny.model()) if lora else tiny.model()
    batch, wanted = DataCollatorForPacking(model=model)(EXAMPLES), reference.all_logits(model, EXAMPLES)
    early, late = model(**batch), model(**batch)
    late.loss.backward()
    assert_equal(early.logits, wanted)
    STEPS[step](model)
    assert_equal(early.logits, wanted)
    if lora:  # the head is frozen
        assert_equal(late.logits, wanted)
    else:
        with pytest.raises(RuntimeError, match="before optimizer.step"):
            late.logits  # noqa: B018


def test_threads_take_turns_on_one_model():
    model, results = tiny.model(use_cache=False).train(), {}
    model.gradient_checkpointing_enable()
    stock, collator = copy.deepcopy(model), DataCollatorForPacking(model=model)
    data = [tiny.examples((3 + number, 9, 5), seed=number) for number in range(3)]

    def work(number):
        for _ in range(4):
            loss = model(**collator(data[number])).loss
            gradient = torch.autograd.grad(loss, model.model.embed_tokens.weight)[0]
            with torch.no_grad():
                results.setdefault(number, []).append((gradient, reference.all_logits(model, data[number])))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    for number, examples in enumerate(data):
        gradient = torch.autograd.grad(reference.mean_loss(stock, examples), stock.model.embed_tokens.weight)[0]
        assert_equal(results[number], [(gradient, reference.all_logits(stock, examples))] * 4)


@pytest.mark.parametrize("raw", [False, True])
def test_a_list_that_changes_is_read_again(raw):
    records = [{"text": "ab" * (1 + number)} for number in range(11)] if raw else tagged(11)
    data, given = records[:5], {"processing_class": tiny.tokenizer()}
    trainer = reference.trainer(tiny.model(), data, given=given | {"eval_dataset": data})
    assert trainer.train().metrics["train_examples"] == trainer.evaluate()["eval_examples"] == 5
    data += records[5:]
    assert trainer.evaluate()["eval_examples"] == trainer.train().metrics["train_examples"] == 11


def test_a_list_that_changes_during_a_run_stops_it():
    class Grow(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            data.append(data[0])

    with pytest.raises(ValueError, match="from 6 to 7 examples during train"):
        reference.trainer(tiny.model(), data := list(EXAMPLES), given={"callbacks": [Grow]}, num_train_epochs=2).train()


@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_a_search_trials_options_take_effect(container, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hp_params", dict)  # it knows only installed backends
    trainer = reference.trainer(
        None, container(tiny.examples([20] * 4)), given={"model_init": lambda: tiny.model()}, overlong="truncate"
    )
    trainer._get_output_dir = lambda trial: trainer.args.output_dir
    trainer.hp_search_backend = transformers.trainer_utils.HPSearchBackend.RAY
    assert trainer.train(trial={"max_length": 8}).metrics["train_tokens"] == 32
    assert trainer.train(trial={"max_length": 10}).metrics["train_tokens"] == 40
    with pytest.raises(ValueError, match="max_length must be a positive integer"):
        trainer.train(trial={"max_length": 0})


def test_attributes_set_after_construction_take_effect():
    trainer = reference.trainer(tiny.model(), EXAMPLES)
    trainer.data_collator = lambda records: {"input_ids": torch.tensor([records[0]["input_ids"][:2]])}
    trainer.args.eval_metrics = ["accuracy"]
    assert trainer.train().metrics["train_tokens"] == 11 and "eval_accuracy" in trainer.evaluate(EXAMPLES)
    trainer.compute_loss_func = lambda output, labels, **_: output.logits.sum() * 0 + 7
    assert trainer.evaluate(EXAMPLES)["eval_loss"] == pytest.approx(7)


@pytest.mark.parametrize("options", [{}, {"dataloader_num_workers": 1}, {"preview": 3}], ids=str)
@pytest.mark.parametrize("wrap", [Stream, lambda records: lambda: records], ids=["dataset", "function"])
def test_a_stream_that_does_not_start_again_loses_nothing(wrap, options):
    options |= reference.in_order(5, max_steps=2, max_length=64)
    trainer = reference.trainer(tiny.model(), wrap(iter(tagged(10))), kind=Recording, **options)
    trainer.train()
    assert trainer.seen == list(range(10)) and trainer.evaluate(wrap(iter(tagged(10))))["eval_examples"] == 10
