"""Small scripts with the habits of the public ones. Under each way in, they end as they do unmodified."""

import copy
from functools import cache

import numpy as np
import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from compat.test_padded import tokens_computed
from datasets import Dataset
from reference import assert_equal
from transformers import Trainer

from hf_pack import DataCollatorForPacking, PackingTrainer, enable_packing

WAYS = ["enable_packing", "collator", "trainer"]
LENGTHS = (3, 5, 8, 4, 10, 7, 4, 6, 9, 5)
TOKENIZER = tiny.tokenizer(frame="<s> $A </s>")
TOKENIZER.model_input_names = ["input_ids", "attention_mask"]


def build(kind, family="bert", **settings):
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(
        tiny.config(family, initializer_range=0.2, **settings)
    )


def run(way, model, collator, data, kind=Trainer, given=None, **options):
    """Trains, and returns the trainer and its predictions."""
    arguments = transformers.Seq2SeqTrainingArguments if kind is not Trainer else transformers.TrainingArguments
    options = reference.settings(per_device_train_batch_size=4, per_device_eval_batch_size=4, **options)
    given = dict(given or {})
    if way == "enable_packing":
        enable_packing(model)
    elif way == "collator":
        collator = DataCollatorForPacking(TOKENIZER, model=model)
    elif way == "trainer":
        kind, given["packing_ratio"] = PackingTrainer, 1
    trainer = kind(model, arguments(**options), collator, data, **given)
    trainer.train()
    return trainer, trainer.predict(data)


def accuracy(prediction):
    predicted, labels = prediction.predictions, prediction.label_ids
    return {"accuracy": float((predicted == labels)[labels != -100].mean()), "rows": len(labels)}


def likeliest(logits, labels):
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)


def choices():
    rows = reference.chunks(tiny.examples(LENGTHS * 3), 3)
    return [{"input_ids": [row["input_ids"] for row in three], "label": at % 3} for at, three in enumerate(rows)]


HABITS = {
    "blocks of text": lambda: (
        tiny.model(),
        transformers.default_data_collator,
        [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in tiny.examples([8] * 10)],
    ),
    "instructions": lambda: (tiny.model(), transformers.DataCollatorForSeq2Seq(TOKENIZER), tiny.examples(LENGTHS)),
    "masked": lambda: (
        tiny.model("roberta", "masked"),
        transformers.DataCollatorForTokenClassification(TOKENIZER),
        tiny.examples(LENGTHS, "masked"),
    ),
    "glue": lambda: (
        tiny.model("bert", "sequence"),
        transformers.DataCollatorWithPadding(TOKENIZER),
        tiny.examples(LENGTHS, "sequence"),
    ),
    "ner": lambda: (
        tiny.model("bert", "token"),
        transformers.DataCollatorForTokenClassification(TOKENIZER),
        tiny.examples(LENGTHS, "token"),
    ),
    "translation": lambda: (
        tiny.model("t5", "seq2seq"),
        transformers.DataCollatorForSeq2Seq(TOKENIZER),
        tiny.examples(LENGTHS, "seq2seq"),
    ),
    "multiple choice": lambda: (
        build("MultipleChoice"),
        transformers.DataCollatorForMultipleChoice(TOKENIZER),
        choices(),
    ),
}


@cache
def outcome(habit, way=None):
    """The weights, labels, predictions and metrics that a script ends with."""
    model, collator, data = HABITS[habit]()
    given = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": likeliest}
    output = run(way, model, collator, Dataset.from_list(data), given=given)[1]
    scored = output.predictions[output.label_ids != -100]
    metrics = [output.metrics[f"test_{name}"] for name in ("accuracy", "rows")]
    return reference.weights(model), output.label_ids, scored, metrics


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("habit", HABITS)
def test_weights_metrics_and_predictions_are_the_unmodified_scripts(habit, way):
    assert_equal(outcome(habit, way), outcome(habit), 1e-4)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_collator_returns_rows_while_a_scripts_loss_keeps_the_flat_layout(workers):
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            loss = F.cross_entropy(output.logits[0, :-1], inputs.get("labels")[0, 1:])
            return (loss, output) if return_outputs else loss

    model, examples, seen = tiny.model(), tiny.examples(LENGTHS), []
    options = {"per_device_eval_batch_size": 10, "dataloader_num_workers": workers, "include_for_metrics": ["inputs"]}
    collator = DataCollatorForPacking(model=model, pad_to_multiple_of=16)
    trainer = OwnLoss(
        model, reference.stock_arguments(**options), collator, compute_metrics=lambda rows: seen.append(rows) or {}
    )
    output = trainer.predict(examples)
    assert output.metrics["test_loss"] == pytest.approx(reference.mean_loss(model, examples).item(), rel=1e-5)
    for example, logits, ids in zip(examples, output.predictions, seen[0].inputs, strict=True):
        wanted = reference.alone(model, example)[0].detach().numpy()
        assert_equal((logits[: len(wanted)], ids[: len(wanted)].tolist()), (wanted, example["input_ids"]))


def test_summaries_are_generated_for_every_example():
    options = {"kind": transformers.Seq2SeqTrainer, "predict_with_generate": True, "generation_max_length": 8}
    stock, *others = (run(way, *HABITS["translation"](), **options)[1] for way in (None, *WAYS[:2]))
    for output in others:
        assert len(output.predictions) == 10
        assert_equal(output[:2], stock[:2])


@pytest.mark.parametrize("lora", [False, True])
def test_generate_on_a_pack_gives_a_text_per_example(lora):
    model, examples = (
        (tiny.with_lora(tiny.model("gpt2"), task_type="CAUSAL_LM") if lora else tiny.model("gpt2")).eval(),
        tiny.examples(),
    )
    batch, options = DataCollatorForPacking(model=model)(examples), {"max_new_tokens": 3, "min_new_tokens": 3}
    wanted = torch.stack([model.generate(torch.tensor([row["input_ids"]]), **options)[0, -3:] for row in examples])
    assert torch.equal(
        model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **options)[:, -3:], wanted
    )
    assert torch.equal(model.generate(**batch, **options)[:, -3:], wanted)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_spans_softmax_covers_its_own_example(family, way):
    data = [
        {"input_ids": row["input_ids"], "start_positions": at % 3, "end_positions": min(2, at % 4)}
        for at, row in enumerate(tiny.examples(LENGTHS))
    ]
    stock = copy.deepcopy(model := build("QuestionAnswering", family))
    output = run(
        way, model, transformers.DataCollatorWithPadding(TOKENIZER), data, train_sampling_strategy="sequential"
    )[1]

    def alone(row):
        return stock(**{name: torch.tensor([value]) for name, value in row.items()})

    for batch in reference.chunks(data, 4):
        for name, gradient in reference.gradients(stock, sum(alone(row).loss for row in batch) / len(batch)).items():
            stock.get_parameter(name).data -= reference.LEARNING_RATE * gradient
    assert_equal(reference.weights(model), reference.weights(stock), 1e-4)
    assert [labels.tolist() for labels in output.label_ids] == [
        [row[f"{end}_positions"] for row in data] for end in ("start", "end")
    ]
    for row, starts, ends in zip(data, *output.predictions, strict=True):
        wanted, length = alone(row), len(row["input_ids"])
        assert_equal(
            np.stack([starts, ends])[:, :length],
            torch.cat([wanted.start_logits, wanted.end_logits]).detach().numpy(),
            1e-3,
        )
        assert starts.argmax() < length


def test_raw_questions_and_choices_are_tokenised():
    given = {"processing_class": TOKENIZER}
    asked = [
        {"question": "Q?", "context": "abcde", "answers": {"text": texts, "answer_start": starts}}
        for texts, starts in ((["cd"], [2]), ([], []))
    ]
    output = reference.trainer(build("QuestionAnswering"), given=given).predict(Dataset.from_list(asked))
    assert [labels.tolist() for labels in output.label_ids] == [[6, 0], [7, 0]]
    with pytest.raises(ValueError, match="does not stand at character 2"):
        reference.trainer(build("QuestionAnswering"), [asked[0] | {"context": "vwxyz"}], given=given)
    model, records = (
        build("MultipleChoice"),
        [{"question": "Q", "choices": options, "label": 1} for options in (["a", "bb"], ["c", "d", "e"])],
    )
    output = reference.trainer(model, given=given | {"peft_config": tiny.lora_config(init_lora_weights=True)}).predict(
        records
    )
    wanted = build("MultipleChoice")(torch.tensor([TOKENIZER(["Q"] * 3, ["c", "d", "e"]).input_ids])).logits
    assert_equal(output.predictions[1], wanted[0].detach().numpy())
    assert output.predictions[0].argmax() < 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", WAYS[:2])
def test_a_compiled_script_ends_on_the_same_weights(way):
    torch.compiler.reset()
    weights = []
    for options in ({"way": None}, {"way": way, "torch_compile": True, "torch_compile_backend": "eager"}):
        model = tiny.model(num_hidden_layers=1)
        _, collator, data = HABITS["instructions"]()
        run(model=model, collator=collator, data=data[:8], **options)
        weights.append(reference.weights(model))
    assert_equal(*weights, 1e-4)


def test_a_plain_accelerate_loop():
    def loop(model):
        batches = torch.utils.data.DataLoader(
            tiny.examples(LENGTHS), 4, collate_fn=transformers.DataCollatorForSeq2Seq(TOKENIZER)
        )
        model, optimizer, batches = (accelerator := Accelerator(cpu=True)).prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), batches
        )
        for batch in batches:
            accelerator.backward(model(**batch).loss)
            optimizer.step(), optimizer.zero_grad()
        return reference.weights(model)

    reference.stock_arguments().device  # noqa: B018  resets accelerate's state
    assert_equal(loop(enable_packing(tiny.model())), loop(tiny.model()))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_accumulation_keeps_the_models_own_scaling(family):
    head, weights = "masked" if family == "bert" else "causal", []
    for way in (None, "enable_packing"):
        model = tiny.model(family, head)
        run(
            way,
            model,
            transformers.DataCollatorForSeq2Seq(TOKENIZER),
            tiny.examples(LENGTHS, head),
            gradient_accumulation_steps=2,
        )
        weights.append(reference.weights(model))
    assert_equal(*weights, 1e-4)


TEXTS = [("a" * (9 + at), "bcd"[: 1 + at % 3] * 2, "xy" * (1 + at % 4)) for at in range(8)]


def test_the_collator_in_trl_says_what_works():
    trl, model = pytest.importorskip("trl"), tiny.model()
    args, collator = trl.SFTConfig(**reference.settings(bf16=False)), DataCollatorForPacking(model=model)
    with pytest.raises(RuntimeError, match=r"enable_packing\(model\)"):
        trl.SFTTrainer(model, args, collator, Dataset.from_list(tiny.examples()), processing_class=TOKENIZER).train()


def test_a_sentence_transformer_ends_on_the_same_weights(tmp_path):
    library, results = pytest.importorskip("sentence_transformers"), []
    tiny.model("bert", "base").save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    data = Dataset.from_list([{"anchor": prompt, "positive": answer} for prompt, _, answer in TEXTS])
    for change in (lambda model: model, enable_packing):
        model = change(library.SentenceTransformer(str(tmp_path), device="cpu"))
        seen = tokens_computed(next(part for part in model.modules() if isinstance(part, transformers.BertModel)))
        args = library.SentenceTransformerTrainingArguments(**reference.settings(per_device_train_batch_size=4))
        loss = library.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        library.SentenceTransformerTrainer(model, args, data, loss=loss).train()
        results.append((reference.weights(model), model.encode(["a", "bcdefgh"]), seen[-1]))
    assert_equal(results[1][:2], results[0][:2], 1e-3)
    assert results[1][2] == 12 < results[0][2]
