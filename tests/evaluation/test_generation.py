"""Generated texts are those of `generate` on each prompt alone."""

import datasets
import evaluate
import faults
import numpy as np
import pyarrow.parquet as pq
import pytest
import reference
import tiny
import torch
from objectives.test_preference import TEMPLATE, turns
from reference import assert_equal
from transformers import Seq2SeqTrainingArguments

from hf_pack import PackingTrainer

NEW = 6
GENERATES = {"predict_with_generate": True, "generation_max_new_tokens": NEW}


def prompted(count=19):
    rows = [example["input_ids"] for example in tiny.examples([3 + 5 * number % 11 for number in range(count)])]
    return [{"input_ids": [*ids, 7, tiny.EOS], "labels": [-100] * len(ids) + [7, tiny.EOS]} for ids in rows]


def alone(model, prompt, **settings):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": NEW, "do_sample": False} | settings
    output = model.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return output if model.config.is_encoder_decoder else output[len(prompt) :]


def assert_generates_as_alone(model, examples, trainer=None, **settings):
    trainer = trainer or reference.trainer(model, **GENERATES)
    got = trainer.predict(examples, **settings).predictions
    for row, example in zip(got.tolist(), examples, strict=True):
        prompt = example["input_ids"] if model.config.is_encoder_decoder else example["input_ids"][:-2]
        wanted = alone(model, prompt, **settings)
        assert row == wanted + [tiny.PAD] * (len(row) - len(wanted))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "qwen3_5_text", "bloom", "t5", "bart"])
def test_each_text_is_that_of_its_prompt_alone(family):
    head = "seq2seq" if family in ("t5", "bart") else "causal"
    examples = tiny.examples(range(2, 12), head) if head == "seq2seq" else prompted(10)
    assert_generates_as_alone(tiny.model(family, head), examples)


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}, {"num_beams": 2}], ids=str
)
def test_settings_mean_what_they_mean_alone(settings):
    assert_generates_as_alone(tiny.with_lora(tiny.model()), prompted(8), **settings)


def test_near_ties_are_settled_as_alone_in_half_precision():
    assert_generates_as_alone(tiny.model().bfloat16(), prompted())


def test_a_batch_that_does_not_fit_is_halved():
    faults.fail_above(model := tiny.model(), 45)
    assert_generates_as_alone(model, prompted())


class Overlap(evaluate.Metric):
    def _info(self):
        features = {"predictions": datasets.Value("string"), "references": datasets.Sequence(datasets.Value("string"))}
        return evaluate.MetricInfo("", "", datasets.Features(features))

    def _compute(self, predictions, references):
        pairs = zip(predictions, references, strict=True)
        return {"score": float(np.mean([len(set(one) & set(other[0])) for one, other in pairs]))}


def test_exact_match_rises_and_chooses_the_best_checkpoint_without_disturbing_training(tmp_path):
    data = [{"messages": turns("x", "y", letter * 2, letter.upper())} for letter in "abcd"]
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "num_train_epochs": 30, "output_dir": str(tmp_path)}
    given = {"processing_class": tiny.tokenizer(TEMPLATE), "eval_dataset": data}
    best = {"eval_strategy": "steps", "save_strategy": "best", "eval_steps": 10, "metric_for_best_model": "exact_match"}
    (plain := reference.trainer(tiny.model(attention_dropout=0.05), data, given=given, **options)).train()
    given["eval_metrics"] = [Overlap(keep_in_memory=True)]
    trainer = reference.trainer(tiny.model(attention_dropout=0.05), data, given=given, **options, **best, **GENERATES)
    assert trainer.evaluate()["eval_exact_match"] == 0
    trainer.train()
    assert_equal(reference.weights(trainer.model), reference.weights(plain.model), 0)
    assert trainer.state.best_metric == 1 and trainer.state.best_model_checkpoint.startswith(f"{tmp_path}/checkpoint-")
    for trainer.args.per_device_eval_batch_size in (1, 16):
        metrics = trainer.evaluate(iter(data))
        assert [metrics[f"eval_{name}"] for name in ("exact_match", "overlap_score", "generated_tokens")] == [1, 1, 2]
    trainer.save_predictions([*data[:2], {"messages": turns("x", "y", "cc")}], tmp_path / "a.parquet")
    table = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert (table["text"], table["reference"]) == (["A", "B", "C"], ["A", "B", None])


def test_a_prompt_without_an_answer_and_one_longer_than_max_length():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    trainer = reference.trainer(model, given={"processing_class": tokenizer}, max_length=8, **GENERATES)
    wanted = alone(model, tokenizer("a long question")["input_ids"])
    for record in ({"prompt": "a long question"}, {"prompt": "a long question", "completion": "x"}):
        assert trainer.predict([record]).predictions[0].tolist() == wanted


def test_the_arguments_of_seq2seq_trainer_give_its_predictions():
    from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer

    args = Seq2SeqTrainingArguments(**reference.settings(), predict_with_generate=True, generation_max_length=NEW)
    model, examples, seen = tiny.model("t5", "seq2seq"), tiny.examples(head="seq2seq"), []
    wanted = Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tiny.tokenizer())).predict(examples)
    PackingTrainer(model, args, compute_metrics=lambda prediction: seen.append(prediction) or {}).evaluate(examples)
    assert np.array_equal(seen[0].predictions, wanted.predictions[:, :NEW]) and len(seen[0].label_ids) == len(examples)
    assert (wanted.predictions[:, NEW:] == model.config.pad_token_id).all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([{"input_ids": [5, 6, 7]}], GENERATES, "Example 0 is running text"),
        (prompted(), {"eval_metrics": ["exact_match"]}, "Set predict_with_generate=True"),
        (prompted(), {"predict_with_generate": True, "generation_max_length": 4}, "leaves no room"),
    ],
)
def test_a_mistake_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        reference.trainer(tiny.model(), **options).evaluate(data)


@pytest.mark.parametrize(("family", "limit"), [("mistral", None), ("llama", 1), ("qwen3_5_text", None)])
def test_a_common_beginning_is_computed_once(family, limit):
    model, seen, beginning = tiny.model(family), [], list(range(10, 70))
    examples = [
        {"input_ids": beginning + row["input_ids"], "labels": [-100] * 60 + row["labels"]} for row in prompted(8)
    ]
    reference.watch_ids(model, lambda ids: seen.append(ids.plain() if hasattr(ids, "plain") else ids))
    trainer = reference.trainer(model, **GENERATES, generation_batch_limit=limit)
    trainer.predict(examples)
    passes = [ids for ids in seen if torch.isin(torch.tensor(beginning), ids).all()]
    assert sum(ids.numel() for ids in passes) < 0.9 * 8 * 60  # with the loss's pass, and one text alone as a check
    assert_generates_as_alone(model, examples, trainer)


def test_a_stop_token_inside_a_prompt_ends_no_text():
    examples = prompted(7)
    for example in examples[::2]:
        example["input_ids"][:-2] = [tiny.EOS] * (len(example["input_ids"]) - 2)
    assert_generates_as_alone(tiny.model(), examples, prefill_chunk_size=4)


def test_beams_in_half_precision_and_llama_4s_temperature_are_as_alone():
    assert_generates_as_alone(tiny.model().bfloat16(), prompted(), num_beams=3)
    warm = {"attn_temperature_tuning": True, "floor_scale": 4, "attn_scale": 2.0, "no_rope_layers": [0, 0]}
    assert_generates_as_alone(tiny.model("llama4_text", **warm), prompted(8))
