"""Each loss of a pair against its formula, on every sequence run alone."""

import copy
import json
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from datasets import Dataset
from reference import assert_equal

from hf_pack import PackingArguments, PackingTrainer
from hf_pack.cli import main

LOSSES = ("dpo", "ipo", "orpo", "simpo", "reward")
SIDES = ("chosen", "rejected")
BETA = 0.5
TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def pairs(count=8, seed=0):
    rng, records = np.random.default_rng(seed), []
    for _ in range(count):
        prompt, record = rng.integers(4, tiny.VOCAB, rng.integers(1, 14)).tolist(), {}
        for side in SIDES:
            answer = rng.integers(4, tiny.VOCAB, rng.integers(1, 9)).tolist()
            record |= {f"{side}_input_ids": prompt + answer, f"{side}_labels": [-100] * len(prompt) + answer}
        records.append(record)
    return records


def build(loss, lora=False, **settings):
    """The adapter is not zero, as after SFT."""
    base = tiny.model(head="sequence", num_labels=1, **settings) if loss == "reward" else tiny.model(**settings)
    return tiny.with_lora(base, **{"task_type": "SEQ_CLS"} if loss == "reward" else {}) if lora else base


def score(model, record, side):
    example = {name: record[f"{side}_{name}"] for name in ("input_ids", "labels")}
    _, loss, count = reference.alone(model, example)
    return -loss, count


def formula(loss, model, start, record, sft=0.0):
    if loss == "reward":
        c, r = (model(torch.tensor([record[f"{side}_input_ids"]])).logits[0, 0] for side in SIDES)
        return -F.logsigmoid(c - r - record.get("margin", 0))
    (c, nc), (r, nr) = (score(model, record, side) for side in SIDES)
    with torch.no_grad():
        c0, r0 = (score(start, record, side)[0] for side in SIDES)
    odds = [x - torch.log(1 - x.exp()) for x in (c / nc, r / nr)]
    value = {
        "dpo": -F.logsigmoid(BETA * (c - c0 - r + r0)),
        "ipo": ((c - c0) / nc - (r - r0) / nr - 1 / (2 * BETA)) ** 2,
        "orpo": -c / nc - BETA * F.logsigmoid(odds[0] - odds[1]),
        "simpo": -F.logsigmoid(BETA * (c / nc - r / nr) - 0.5),
    }[loss]
    return value - sft * c / nc


def descend(loss, model, updates, start=None, **options):
    start, losses = start or copy.deepcopy(model.eval()), []
    for records in updates:
        mean = sum(formula(loss, model, start, record, **options) for record in records) / len(records)
        grads = reference.gradients(model, mean)
        with torch.no_grad():
            for name, grad in grads.items():
                model.get_parameter(name).sub_(reference.LEARNING_RATE * grad)
        losses.append(mean.item())
    return losses


def trainer_for(loss, model, data, given=None, **options):
    options = reference.in_order(2, gradient_accumulation_steps=2, objective=loss) | options
    return reference.trainer(
        model, data, given=given, **options, **{"preference_beta": BETA} if loss != "reward" else {}
    )


def assert_follows_the_formula(loss, model, stock, ranks=1, data=None, **options):
    records = pairs(8 * ranks)
    (trainer := trainer_for(loss, model, records if data is None else data(records), **options)).train()
    wanted = descend(loss, stock, reference.chunks(records, 4 * ranks))
    assert_equal(reference.whole_weights(trainer.model), reference.weights(stock), 1e-4)
    assert reference.logged(trainer) == pytest.approx(wanted, rel=2e-4)
    return trainer


@pytest.mark.parametrize(("lora", "limit"), [(False, 1000), (True, 40), (False, 12)])
@pytest.mark.parametrize("loss", LOSSES)
def test_two_updates_follow_the_formula(loss, lora, limit):
    assert_follows_the_formula(loss, build(loss, lora), build(loss, lora), max_tokens_per_forward=limit)


@pytest.mark.parametrize("lora", [False, True])
def test_a_streams_reference_is_the_model_as_it_started(lora):
    options = {"data": iter, "max_steps": 2, "max_length": 32}
    assert_follows_the_formula("dpo", build("dpo", lora), build("dpo", lora), **options)


@pytest.mark.parametrize("data", [list, iter])
def test_another_reference_and_an_sft_term(data):
    model, stock, other = tiny.model(), tiny.model(), tiny.model("qwen2", hidden_size=48)
    options = {"preference_sft_weight": 0.3, "max_steps": 2, "max_length": 32}
    trainer_for("dpo", model, data(pairs()), {"ref_model": other}, **options).train()
    descend("dpo", stock, reference.chunks(pairs(), 4), other, sft=0.3)
    assert_equal(reference.weights(model), reference.weights(stock), 1e-4)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_takes_margins_and_shares_only_if_it_is_causal(family):
    model, stock = (tiny.model(family, "sequence", num_labels=1) for _ in range(2))
    records, rows = [record | {"margin": at / 4} for at, record in enumerate(pairs())], []
    reference.watch_ids(model, lambda ids: rows.append(ids.numel()))
    trainer_for("reward", model, records, objective="auto").train()
    descend("reward", stock, reference.chunks(records, 4))
    assert_equal(reference.weights(model), reference.weights(stock), 1e-4)
    tokens = sum(len(record[f"{side}_input_ids"]) for record in records[4:] for side in SIDES)
    assert (rows[-1] < tokens) is (family == "llama")


def test_each_prompt_is_computed_once_and_the_reference_once():
    records, rows = [own for own in pairs(30) if own["chosen_labels"].count(-100) > 4], []
    trainer = reference.trainer(model := tiny.model(), records, num_train_epochs=2, per_device_train_batch_size=2)
    begin = trainer._given.reference.begin
    trainer._given.reference.begin = lambda *given: (
        reference.watch_ids(model, lambda ids: rows.append(ids.numel())),
        begin(*given),
    )
    trainer.train()
    once = sum(
        len(own["chosen_input_ids"] + own["rejected_input_ids"]) - own["chosen_labels"].count(-100) for own in records
    )
    assert sum(rows) == pytest.approx(3 * once, abs=30) == 3 * trainer.get_train_dataloader().source.lengths.sum()


@pytest.mark.parametrize(("lora", "data"), [(False, list), (True, list), (True, iter)])
def test_resuming_keeps_the_first_reference(lora, data, tmp_path):
    options = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1, "max_steps": 2, "max_length": 32}
    (unbroken := trainer_for("dpo", build("dpo", lora), data(pairs()), **options)).train()
    (resumed := trainer_for("dpo", build("dpo", lora), data(pairs()), **options)).train(str(tmp_path / "checkpoint-1"))
    assert_equal(reference.weights(resumed.model), reference.weights(unbroken.model), 0)
    assert resumed.evaluate(pairs(seed=1))["eval_loss"] == unbroken.evaluate(pairs(seed=1))["eval_loss"]
    later = trainer_for("dpo", unbroken.model, data(pairs()), **options)
    with pytest.raises(ValueError, match="load the model that the run started from"):
        later.train(str(tmp_path / "checkpoint-1"))
        assert_equal(reference.weights(later.model), reference.weights(resumed.model), 0)  # the stored scores served
        later.evaluate(pairs(seed=1))


@pytest.mark.parametrize("lora", [False, True])
def test_evaluation_after_training_is_per_pair_and_the_same_at_any_batch_size(lora, tmp_path):
    model, start, new = build("dpo", lora), build("dpo", lora), pairs(7, seed=2)
    trainer = trainer_for("dpo", model, pairs())
    before = trainer.evaluate(new)
    assert (before["eval_loss"], before["eval_rewards/accuracies"]) == (pytest.approx(np.log(2)), 0)
    trainer.train()
    trained, wanted = reference.weights(model), [formula("dpo", model, start, own).item() for own in new]
    assert [own.loss for own in trainer.iter_predictions(new)] == pytest.approx(wanted, rel=1e-4)
    gains = np.array(
        [[(score(model, own, side)[0] - score(start, own, side)[0]).item() for side in SIDES] for own in new]
    )
    for trainer.args.per_device_eval_batch_size in (1, 16):
        metrics = trainer.evaluate(new)
        assert metrics["eval_rewards/accuracies"] == pytest.approx((gains[:, 0] > gains[:, 1]).mean())
        assert metrics["eval_rewards/rejected"] == pytest.approx(BETA * gains[:, 1].mean(), rel=1e-3)
    trainer.save_predictions(new, tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["rewards/chosen"].to_pylist() == pytest.approx(
        BETA * gains[:, 0], abs=1e-4
    )
    assert_equal(reference.weights(model), trained, 0)
    assert {"rewards/margins", "logps/chosen", "logps/rejected"} < set(trainer.state.log_history[0])


def test_dropout_is_off_unless_asked_for():
    def model():
        return tiny.with_lora(tiny.model(attention_dropout=0.3), lora_dropout=0.3)

    trainer = assert_follows_the_formula("dpo", model(), model())
    assert trainer.model.config.attention_dropout == 0.3
    with pytest.raises(AssertionError):
        assert_follows_the_formula("dpo", model(), model(), preference_dropout=True)


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def shown(records, head="causal", **options):
    """Each side of the first pair, with its targets in brackets."""
    tokenizer, model = tiny.tokenizer(TEMPLATE), tiny.model(head=head, num_labels=1)
    trainer = reference.trainer(model, records, given={"processing_class": tokenizer}, max_steps=1, **options)

    def text(side):
        start = int(np.argmax(side.target_labels != -100)) if side.causal else len(side)
        targets = side.target_labels[start:]
        return (
            tokenizer.decode(side.input_ids[:start]) + f"({tokenizer.decode(targets[targets != -100])})" * side.causal
        )

    return list(map(text, trainer.get_train_dataloader().source.first.sequences.values()))


ANSWER = {"role": "assistant", "content": "yes"}, {"role": "assistant", "content": "no"}
CHATS = {
    "messages": {"prompt": turns("a", "b", "c"), "chosen": [ANSWER[0]], "rejected": [ANSWER[1]]},
    "whole": {"chosen": turns("a", "b", "c", "yes"), "rejected": turns("a", "b", "c", "no")},
    "whole, and more": {
        "prompt": "c",
        "chosen": turns("a", "b", "c", "yes"),
        "rejected": turns("a", "b", "c", "no"),
        "messages": turns("a", "b", "c", "yes"),
    },
    "texts after messages": {"prompt": turns("a", "b", "c"), "chosen": "yes", "rejected": "no"},
    "sharegpt": {
        "conversations": [
            {"from": who, "value": text} for who, text in zip(("human", "gpt", "human"), "abc", strict=True)
        ],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    "alpaca": {"instruction": "c", "input": "", "history": [["a", "b"]], "chosen": "yes", "rejected": "no"},
}


@pytest.mark.parametrize("kind", [list, Dataset.from_list, iter], ids=["list", "arrow", "stream"])
@pytest.mark.parametrize("shape", CHATS)
def test_every_shape_of_a_chat_gives_the_same_pair(shape, kind):
    prompt = "[u]a</s>\n[a]b</s>\n[u]c</s>\n[a]"
    assert shown(kind([CHATS[shape]]), max_length=64) == [f"{prompt}(yes</s>)", f"{prompt}(no</s>)"]


def test_plain_texts_and_tokens_give_the_same_pair():
    def ids(text):
        return tiny.tokenizer()(text, add_special_tokens=False)["input_ids"]

    for record in (
        {"prompt": "Q: a?", "chosen": " yes", "rejected": " no"},
        {"chosen": "Q: a? yes", "rejected": "Q: a? no</s>"},
        {"prompt_ids": ids("<s>Q: a?"), "chosen_ids": ids(" yes</s>"), "rejected_ids": ids(" no</s>")},
    ):
        assert shown([record], pair_format="plain") == ["<s>Q: a?( yes</s>)", "<s>Q: a?( no</s>)"]


def test_an_overlong_pair_keeps_both_answers_after_one_prompt():
    record = {"prompt": "abcdefghijklmnopqrst", "chosen": "YES", "rejected": "N" * 30}
    cut = {"max_length": 12, "overlong": "truncate", "pair_format": "plain"}
    with pytest.warns(UserWarning, match="1 examples over 12 tokens truncated"):
        assert shown([record], **cut) == ["<s>pqrst(YES</s>)", "<s>pqrst(NNNNNN)"]
        assert shown([record], "sequence", **cut) == ["<s>pqrstYES</s>", "<s>pqrstNNNNN</s>"]
    with pytest.warns(UserWarning, match="1 now have identical sides"):
        shown([record | {"chosen": "N" * 29 + "Y"}], **cut)
    with pytest.warns(UserWarning, match="1 examples are pairs whose two sides are identical"):
        shown([record, record | {"rejected": "YES"}])


def test_a_reward_model_scores_new_texts_as_it_scored_the_sides():
    tokenizer, model = tiny.tokenizer(TEMPLATE), build("reward")
    trainer = reference.trainer(model, [CHATS["whole"]], given={"processing_class": tokenizer})
    trainer.train()
    chats = [{"messages": CHATS["whole"][side]} for side in SIDES]
    wanted = [
        model(torch.tensor([tokenizer.apply_chat_template(own["messages"])["input_ids"]])).logits.item()
        for own in chats
    ]
    assert trainer.predict([CHATS["whole"]]).predictions[0] == pytest.approx(wanted, abs=1e-5)
    for own in (trainer, reference.trainer(model, given={"processing_class": tokenizer})):
        assert own.predict(chats).predictions.ravel() == pytest.approx(wanted, abs=1e-5)
    both = trainer.predict([{"prompt": "a", "chosen": "b", "rejected": "c"}]).predictions[0]
    assert trainer.predict([{"prompt": "a", "completion": side} for side in "bc"]).predictions.ravel() == pytest.approx(
        both, abs=1e-5
    )


GOOD = {"prompt": "a", "chosen": "b", "rejected": "c"}


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([GOOD, GOOD | {"rejected": " "}], {}, "Example 1: 'rejected' is empty. Fill"),
        ([GOOD, {"prompt": "a", "rejected": "c"}], {}, "Example 1: 'chosen' is empty"),
        ([{"prompt": "a", "chosen": "b"}], {}, "no 'rejected'.*Add or rename"),
        ([CHATS["whole"] | {"rejected": turns("a", "b", "c", "")}], {}, "Example 0: 'rejected' ends without an answer"),
        (
            [CHATS["whole"], CHATS["whole"] | {"rejected": turns("a", "b", "x", "no")}],
            {},
            "Example 1: its prompt differs",
        ),
        ([CHATS["whole"] | {"prompt": "x"}], {}, "Example 0: its prompt differs from"),
        ([{"chosen": "ab", "rejected": "cd"}], {}, "Example 0: .*no common start"),
        ([pairs()[0] | {key: pairs()[1][key] for key in ("chosen_input_ids", "chosen_labels")}], {}, "prompt differs"),
        ([pairs()[0] | {"chosen_labels": [-100] * len(pairs()[0]["chosen_labels"])}], {}, "'chosen' is empty"),
        ([GOOD], {"objective": "dop"}, "objective must be one of auto, dpo"),
        ([GOOD], {"objective": "kto"}, "unpaired feedback"),
        ([GOOD], {"objective": "grpo"}, "online method"),
        ([{"prompt": "a", "completion": "b", "label": True}], {"objective": "dpo"}, "unpaired feedback, as for KTO"),
        ([GOOD], {"objective": "reward"}, "num_labels=1"),
        ([GOOD], {"preference_margin": 1.0}, "is for simpo, reward, but the objective is dpo"),
        ([{"text": "a"}], {"preference_beta": 1.0}, "does not train on pairs"),
    ],
)
def test_a_mistake_names_the_record_and_the_fix(records, options, message):
    with pytest.raises(ValueError, match=message):
        shown(records, **options)


def test_named_columns_still_train_on_the_chosen_answers():
    assert shown([GOOD], completion_column="chosen") == ["[u]a</s>\n[a](b</s>)"]


def test_profile_counts_a_prompt_once(tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps([GOOD | {"prompt": "abcdefgh" + own} for own in "xy"]))
    tiny.tokenizer().save_pretrained(tmp_path / "t")
    main(["profile", str(tmp_path / "a.json"), "--tokenizer", str(tmp_path / "t"), "--json", "--preview"])
    report = json.loads(capsys.readouterr().out)
    assert report["tokens"] == 2 * (10 + 2 + 2) and "rejected: <s>abcdefghx[[c</s>]]" in report["preview"]


def assert_follows_trl(build, tokenizer, records, learning_rate, tolerance):
    from trl import DPOConfig, DPOTrainer

    options = reference.settings(per_device_train_batch_size=2, learning_rate=learning_rate, bf16=False)
    options |= {"gradient_checkpointing": False, "gradient_accumulation_steps": 2}
    data, logs = Dataset.from_list(records), []
    for kind in (DPOTrainer, PackingTrainer):
        with warnings.catch_warnings(action="ignore"):
            trainer = kind(build(), args=DPOConfig(**options, beta=0.2), train_dataset=data, processing_class=tokenizer)
            trainer.train()
        names = ("loss", "rewards/chosen", "rewards/margins", "logps/rejected")
        logs.append(np.array([reference.logged(trainer, name) for name in names]))
    assert np.ptp(logs[0][0]) > 10 * tolerance
    np.testing.assert_allclose(logs[1], logs[0], atol=tolerance, rtol=tolerance)


def test_dpo_follows_trls_curve():
    records = [
        {"prompt": "Q" * (1 + at % 5), "chosen": "ab"[: 1 + at % 2], "rejected": "xyz"[at % 3 :]} for at in range(12)
    ]
    assert_follows_trl(lambda: tiny.with_lora(tiny.model()), tiny.tokenizer(), records, 0.1, 1e-3)


def test_a_config_of_trl_that_cannot_be_followed_is_refused():
    from trl import DPOConfig, KTOConfig

    options = reference.settings(bf16=False)
    for args, message in ((DPOConfig(**options, loss_type="hinge"), "loss_type"), (KTOConfig(**options), "KTO")):
        with pytest.raises(ValueError, match=message):
            PackingTrainer(tiny.model(), args, train_dataset=pairs())
    assert PackingTrainer(tiny.model(), PackingArguments(**options), train_dataset=pairs(), objective="orpo").train()


def test_a_named_conversation_is_a_prompt_if_it_awaits_a_reply():
    record = {"dialogue": turns("a", "b", "c"), "chosen": "yes", "rejected": "no"}
    assert shown([record], messages_column="dialogue") == shown([CHATS["whole"]])
    assert len(shown([CHATS["whole"]], messages_column="chosen")) == 1


def test_a_prompt_beside_whole_conversations_is_neither_doubled_nor_lost():
    record = {"prompt": "a", "chosen": turns("a", "yes"), "rejected": turns("a", "no")}
    assert shown([record], completion_column="chosen") == shown([record])[:1]
    assert shown([record | {"prompt": "<|user|>\na</s>\n<|assistant|>"}]) == shown([record])
    with pytest.raises(ValueError, match="its prompt differs"):
        shown([record | {"prompt": "Context: long. a"}])
    with pytest.raises(ValueError, match="no place for 'system'"):
        shown([{"system": "s", "chosen": "Q: yes", "rejected": "Q: no"}])


def test_a_used_up_generator_still_counts_as_pairs():
    given = {"eval_dataset": pairs(seed=1)}
    (trainer := trainer_for("auto", build("dpo"), iter(pairs()), given, max_steps=2, max_length=32)).train()
    assert "eval_rewards/margins" in trainer.evaluate()


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_single_answer_is_read_and_cut_as_its_side_was(family):
    tokenizer, model = tiny.tokenizer(), tiny.model(family, "sequence", num_labels=1)
    tokenizer.cls_token = tokenizer.bos_token if family == "bert" else None
    trainer = reference.trainer(model, given={"processing_class": tokenizer}, objective="reward", max_length=24)
    for prompt in ({"instruction": "a", "input": "b", "history": [["c", "d"]]}, {"prompt": "abcdef" * 9}):
        both = trainer.predict([prompt | {"chosen": "yes", "rejected": "nay"}]).predictions[0]
        alone = trainer.predict([prompt | {"completion": own} for own in ("yes", "nay")]).predictions
        assert alone.ravel() == pytest.approx(both, abs=1e-6) and both[0] != both[1]


def test_a_slightly_later_model_is_no_reference_in_half_precision(tmp_path):
    options = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1, "max_steps": 2, "max_length": 32}
    options |= {"bf16": True, "learning_rate": 0.003}
    (first := trainer_for("dpo", build("dpo", True), iter(pairs()), **options)).train()
    trainer_for("dpo", build("dpo", True), iter(pairs()), **options).train(str(tmp_path / "checkpoint-1"))
    with pytest.raises(ValueError, match="load the model that the run started from"):
        trainer_for("dpo", first.model, iter(pairs()), **options).train(str(tmp_path / "checkpoint-1"))
