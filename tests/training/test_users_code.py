"""A loss, a hook or an override that we did not write gets the stock Trainer's batches, whatever is in them."""

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from reference import assert_equal
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding, LlamaForCausalLM, Trainer, TrainerCallback

from hf_pack import Objective, PackingTrainer
from training.test_updates import Steps

RARE = 90
# Only the longest example, the last, holds the rare token.
TEXTS = [{"input_ids": [5 + row + at for at in range(4 + 2 * row)] + [RARE] * 3 * (row == 7)} for row in range(8)]
TEXTS = [text | {"labels": text["input_ids"], "group": min(row, 6)} for row, text in enumerate(TEXTS)]
CLASSES = [{"input_ids": text["input_ids"], "labels": row % 2} for row, text in enumerate(TEXTS)]


def trained(model, data, batch=8, **options):
    reference.trainer(model, data, **reference.in_order(batch, max_tokens_per_forward=24) | options).train()
    return reference.weights(model)


def trained_padded(model, data, kind=Trainer, batch=8, given=(), **options):
    pads = DataCollatorForSeq2Seq if isinstance(data[0]["labels"], list) else DataCollatorWithPadding
    args = reference.stock_arguments(per_device_train_batch_size=batch, train_sampling_strategy="sequential", **options)
    kind(model, args, pads(tiny.tokenizer()), data, **dict(given)).train()
    return reference.weights(model)


def weighted_loss(output, labels, **_):
    weights = torch.ones(output.logits.shape[-1]).index_fill(0, torch.tensor([RARE]), 50.0)
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), weights)


def overriding(base):
    class Weighted(base):
        def compute_loss(self, model, inputs, **_):
            return weighted_loss(model(**inputs), inputs["labels"])

    return Weighted


def test_an_override_that_weights_a_rare_token_gives_the_stock_update(capsys):
    wanted = trained_padded(tiny.model(), TEXTS, overriding(Trainer))
    assert_equal(trained(tiny.model(), TEXTS, kind=overriding(PackingTrainer)), wanted)
    assert "set couples_examples = False on the trainer" in capsys.readouterr().out
    (believed := overriding(PackingTrainer)).couples_examples = False
    with pytest.raises(AssertionError):
        assert_equal(trained(tiny.model(), TEXTS, kind=believed), wanted)


def test_a_function_that_weights_a_rare_token_gives_the_stock_update():
    given = {"compute_loss_func": weighted_loss}
    assert_equal(trained(tiny.model(), TEXTS, given=given), trained_padded(tiny.model(), TEXTS, given=given))


class AgainstItsGroup(Objective):
    """Only the two longest examples share a group."""

    def __init__(self):
        self.sizes = []

    def loss(self, states):
        self.sizes.append(len(states.pack))
        rewards, groups = 0.1 * states.sequence_log_probs(), states.column("group")
        others = (groups[:, None] == groups).float().fill_diagonal_(0)
        return (rewards - others @ rewards / others.sum(1).clamp(min=1)) ** 2


def test_an_objective_that_says_nothing_sees_each_micro_batch_once():
    def run(couples, **options):
        (objective := AgainstItsGroup()).couples_examples = couples
        options = {"gradient_accumulation_steps": 2, "given": {"objective": objective}} | options
        return trained(tiny.model(), TEXTS, 4, **options), objective.sizes

    weights, sizes = run(None, memory_limit="1GiB")  # which has passes measured
    assert sizes == [4, 4] and run(False, max_tokens_per_forward=1000)[1] == [8]
    assert_equal(weights, run(True, max_tokens_per_forward=1000)[0])


@pytest.mark.parametrize("holder", ["function", "trainer"])
def test_a_declaration_lets_micro_batches_be_joined(holder):
    def mean(output, labels, **_):
        sizes.append(len(labels))
        return F.cross_entropy(output.logits, labels)

    sizes, options = [], reference.in_order(2, gradient_accumulation_steps=4)
    trainer = reference.trainer(tiny.model("bert", "sequence"), CLASSES, given={"compute_loss_func": mean}, **options)
    (mean if holder == "function" else trainer).couples_examples = False
    trainer.train()
    assert sizes == [8]


def test_an_objectives_declaration_does_not_speak_for_an_override():
    class Delegating(PackingTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs)

    (objective := AgainstItsGroup()).couples_examples = False
    trained(tiny.model(), TEXTS, 4, kind=Delegating, gradient_accumulation_steps=2, given={"objective": objective})
    assert objective.sizes == [4, 4]


@pytest.mark.parametrize("part", ["bert", "bert.embeddings", "bert.encoder", "bert.encoder.layer.0"])
def test_a_hook_that_reads_the_first_tokens_sees_the_padded_batch(part):
    def hooked():
        model, seen = tiny.model("bert", "sequence"), []
        model.get_submodule(part).register_forward_hook(lambda _, __, output: seen.append(output))

        def spread_them(module, inputs, output):
            states = seen[-1] if isinstance(seen[-1], torch.Tensor) else seen[-1][0]
            if "loss" in output and len(states) > 1:
                output.loss = output.loss - states[:, 0].var(0).mean()

        model.register_forward_hook(spread_them)
        return model

    assert_equal(trained(hooked(), CLASSES, 4), trained_padded(hooked(), CLASSES, batch=4))


def test_a_hook_inside_a_layer_turns_nothing_off():
    def rows(hook_on):
        model, seen = tiny.model(), []
        model.get_submodule(hook_on).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
        trained(model, TEXTS, 4, gradient_accumulation_steps=2, max_tokens_per_forward=1000)
        return seen[-1]

    assert rows("model.layers.0.mlp") == (1, sum(len(text["input_ids"]) for text in TEXTS))
    assert rows("model.layers.0") == (4, len(TEXTS[-1]["input_ids"]))


def test_a_whole_batch_that_cannot_fit_is_refused_before_the_first_step_and_both_fixes_work():
    def start(batch, couples=None):
        model, data = tiny.model(vocab_size=3000), tiny.examples([64] * 32)
        options = reference.in_order(batch, memory_limit="24MiB", max_steps=1, max_tokens_per_forward=128)
        trainer = reference.trainer(model, data, kind=overriding(PackingTrainer), **options)
        trainer.couples_examples = couples
        return trainer

    with pytest.raises(torch.OutOfMemoryError, match=r"to \d+% of what.*couples_examples = False") as refusal:
        (trainer := start(32)).train()
    assert trainer.state.global_step == 0
    share = int(str(refusal.value).partition("%")[0].split()[-1]) / 100
    assert start(int(32 * share)).train().global_step == start(32, couples=False).train().global_step == 1


def test_sequences_that_a_loss_compares_each_draw_their_own_dropout():
    class RDrop(Objective):
        sequences, couples_examples = ("a", "b"), False

        def loss(self, states):
            return (states["a"].sequence_log_probs() - states["b"].sequence_log_probs()) ** 2

    data = [{"a_input_ids": text["input_ids"], "b_input_ids": text["input_ids"]} for text in TEXTS]
    trainer = reference.trainer(tiny.model(attention_dropout=0.3), data, given={"objective": RDrop()})
    assert trainer.train().training_loss > 1e-3 and trainer.evaluate(data)["eval_loss"] < 1e-8


@pytest.mark.parametrize("where", ["training_step", "get_batch_samples", "_prepare_inputs", "pre-hook"])
def test_what_a_script_edits_in_a_batch_is_trained_on(where):
    def edit(inputs):
        ids = inputs["input_ids"]
        odd = (ids + inputs["position_ids"] + inputs["sequence_id"]) % 3 == 0
        return {
            **inputs,
            "input_ids": ids.where(~odd, RARE),
            "labels": inputs["labels"].where(inputs["labels"] != 9, 8),
        }

    class Editing(PackingTrainer):
        pass

    model, data = tiny.model(), [{"input_ids": list(range(5, 20))}] * 4  # so that all could be shared
    if where == "pre-hook":
        model.register_forward_pre_hook(lambda _, args, named: (args, edit(named)), with_kwargs=True)
    elif where == "get_batch_samples":

        def samples(self, *args):
            batches, count = PackingTrainer.get_batch_samples(self, *args)
            return list(map(edit, batches)), count

        Editing.get_batch_samples = samples
    elif where == "training_step":
        Editing.training_step = lambda self, net, inputs, _: PackingTrainer.training_step(self, net, edit(inputs))
    else:
        Editing._prepare_inputs = lambda self, inputs: edit(PackingTrainer._prepare_inputs(self, inputs))
    ids, steps = torch.arange(5, 20), torch.arange(15)
    edited = [edit({"input_ids": ids, "labels": ids, "position_ids": steps, "sequence_id": row}) for row in range(4)]
    edited = [{name: row[name].tolist() for name in ("input_ids", "labels")} for row in edited]
    reference.descend(stock := tiny.model(), [edited])
    assert_equal(trained(model, data, kind=Editing), reference.weights(stock))


def masking(base):
    class Masking(base):
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs({**inputs, "labels": inputs["labels"].where(inputs["labels"] % 2 > 0, -100)})

    return Masking


def pasting(base):
    return type("Pasted", (base,), {"training_step": Trainer.training_step})


@pytest.mark.parametrize("subclass", [masking, pasting])
def test_an_override_gives_the_stock_update_under_accumulation(subclass):
    data = [{"input_ids": text["input_ids"], "labels": [-100, *text["labels"][1:]]} for text in TEXTS]
    got = trained(tiny.model(), data, 2, kind=subclass(PackingTrainer), gradient_accumulation_steps=4)
    assert_equal(got, trained_padded(tiny.model(), data, subclass(Trainer), 2, gradient_accumulation_steps=4))


def test_a_hook_that_clips_a_gradient_gets_that_of_the_batch():
    def clipping():
        (model := tiny.model()).model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return model

    assert_equal(trained(clipping(), TEXTS), trained_padded(clipping(), TEXTS), 1e-5)


@pytest.mark.parametrize("part", ["model.layers.0", "model.layers.0.mlp"])
def test_an_override_finds_every_token_of_its_batch_in_what_a_hook_collects(part):
    class Checking(PackingTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss = super().compute_loss(model, inputs, **kwargs)
            shapes.append((seen[-1].shape[:2], inputs["input_ids"].shape))
            return loss

    model, seen, shapes = tiny.model(), [], []
    model.get_submodule(part).register_forward_hook(lambda _, __, output: seen.append(output))
    trained(model, TEXTS, kind=Checking)
    assert shapes == [((1, 91), (1, 91))]


def test_a_hook_that_changes_the_loss_counts_in_evaluation_and_one_that_changes_logits_is_refused():
    def doubling(name):
        model = tiny.model("bert", "sequence")
        model.register_forward_hook(lambda _, __, output: setattr(output, name, 2 * output[name]))
        return reference.trainer(model, CLASSES)

    plain = reference.mean_loss(tiny.model("bert", "sequence"), CLASSES, "sequence").item()
    assert doubling("loss").evaluate(CLASSES)["eval_loss"] == pytest.approx(2 * plain, rel=1e-4)
    with pytest.raises(ValueError, match="changes its logits"):
        doubling("logits").train()


class HidesTheRareToken(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return super().forward(input_ids=input_ids, attention_mask=mask * (input_ids != RARE), labels=labels, **kwargs)


def hiding():
    (model := tiny.model()).__class__ = HidesTheRareToken
    return model


def test_a_forward_that_treats_a_rare_token_differently_is_run_as_written():
    data = [{"input_ids": text["input_ids"], "labels": [-100, *text["labels"][1:]]} for text in TEXTS]
    assert_equal(trained(hiding(), data), trained_padded(hiding(), data))


def test_weights_are_not_dropped_from_a_models_own_loss_for_a_hook():
    (model := hiding()).model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="weight_column cannot be applied"):
        trained(model, TEXTS, weight_column="group")


def test_a_guard_in_training_step_sees_a_loss_that_is_not_finite():
    class Guarded(PackingTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (float("nan") if self.state.global_step == 1 else 1)

        def training_step(self, model, inputs, num_items_in_batch=None):
            if not torch.isfinite(loss := super().training_step(model, inputs, num_items_in_batch)):
                model.zero_grad()
            return loss

    reference.descend(stock := tiny.model(), [TEXTS[:3], TEXTS[6:]])
    assert_equal(trained(tiny.model(), TEXTS, 3, kind=Guarded), reference.weights(stock))


@pytest.mark.parametrize("name", ["ref_model", "teacher", "objective"])
def test_an_attribute_that_is_set_later_counts_as_the_constructors_argument(name):
    pairs = [{"prompt": "ab", "chosen": "cd", "rejected": "e"}]
    value = AgainstItsGroup() if name == "objective" else tiny.model(hidden_size=48)

    def loss(given, later):
        given = given | {"processing_class": tiny.tokenizer()}
        trainer = reference.trainer(tiny.model(), pairs if name == "ref_model" else TEXTS, given=given, kind=Steps)
        vars(trainer).update(later)
        return trainer.train().training_loss

    assert loss({}, {name: value}) == pytest.approx(loss({name: value}, {}))
    assert loss({}, {name: value}) != pytest.approx(loss({}, {}), rel=1e-3)


class Unfreeze(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            model.requires_grad_(True)


def frozen_classifier():
    model = tiny.model("bert", "sequence")
    model.bert.requires_grad_(False)
    return model


def test_an_encoder_is_trained_from_when_it_unfreezes():
    reference.descend(stock := frozen_classifier(), [CLASSES[:4]], "sequence")
    reference.descend(stock.requires_grad_(True), [CLASSES[4:]], "sequence")
    assert_equal(trained(frozen_classifier(), CLASSES, 4, given={"callbacks": [Unfreeze]}), reference.weights(stock))


def test_a_run_that_unfroze_its_encoder_resumes(tmp_path):
    options = reference.in_order(2, optim="adamw_torch", weight_decay=0.1, learning_rate=0.01, output_dir=tmp_path)
    options |= {"given": {"callbacks": [Unfreeze]}, "save_strategy": "steps", "save_steps": 2}
    reference.trainer(whole := frozen_classifier(), CLASSES, **options).train()
    reference.trainer(resumed := frozen_classifier(), CLASSES, **options).train(str(tmp_path / "checkpoint-2"))
    assert_equal(reference.weights(resumed), reference.weights(whole), 1e-7)


def test_weights_that_an_adapter_is_saved_without_are_not_unfrozen_in_silence():
    model = tiny.with_lora(tiny.model())
    with pytest.raises(ValueError, match="modules_to_save"):
        trained(model, TEXTS, 4, given={"callbacks": [Unfreeze]})
