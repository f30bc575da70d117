"""Weights, a teacher, a user's objective and losses that couple a batch, each against the plain way of computing it."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import faults
import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from compat.test_collator import LargestTensor
from datasets import Dataset
from reference import assert_equal
from torch import nn

from hf_pack import Objective, PackingTrainer, encode_pack
from hf_pack.training.counting import LiveBytes

LENGTHS = (3, 5, 8, 2, 10, 7, 4, 6, 9, 3, 11, 5, 6, 2, 8, 4, 7, 3, 5)
BATCH, ACCUMULATION = 4, 2


@dataclass
class Case:
    model: nn.Module
    records: list
    plain: Callable  # (model, the records of one micro-batch) -> their summed loss, and what it is divided by
    given: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    kind: type = PackingTrainer


def assert_learns_the_plain_way(case, limit, ranks=1, stock=None, **options):
    stock = copy.deepcopy(case.model) if stock is None else stock
    sizes = {"gradient_accumulation_steps": ACCUMULATION, "per_device_eval_batch_size": BATCH, "logits_chunk_tokens": 5}
    options = reference.in_order(BATCH, max_tokens_per_forward=limit, **sizes | case.options | options)
    trainer = reference.trainer(case.model, case.records, given=case.given, kind=case.kind, **options)
    trainer.train()

    def mean(records):
        totals, counts = zip(*(case.plain(stock, batch) for batch in reference.chunks(records, BATCH)), strict=True)
        return sum(totals) / sum(counts)

    losses = []
    for update in reference.chunks(case.records, BATCH * ACCUMULATION * ranks):
        losses.append((loss := mean(update)).item())
        for name, gradient in reference.gradients(stock, loss).items():
            stock.get_parameter(name).data -= reference.LEARNING_RATE * gradient
    assert reference.logged(trainer) == pytest.approx(losses, rel=1e-4)
    got = {
        name: getattr(weight, "full_tensor", weight.clone)() for name, weight in reference.weights(case.model).items()
    }
    assert_equal(got, reference.weights(stock), 1e-4)
    assert trainer.evaluate(case.records)["eval_loss"] == pytest.approx(mean(case.records).item(), rel=1e-3)
    return trainer


def weighted(records):
    return [record | {"w": (0.0, 1.0, 2.5, 0.5, 3)[number % 5] + 0.0} for number, record in enumerate(records)]


def weights(family="llama", head="causal", kind=PackingTrainer, **given):
    def plain(model, records):
        terms = [(record["w"], *reference.alone(model, record, head)[1:]) for record in records]
        return sum(weight * loss for weight, loss, _ in terms), sum(weight * count for weight, _, count in terms)

    return Case(
        tiny.model(family, head), weighted(tiny.examples(LENGTHS, head)), plain, given, {"weight_column": "w"}, kind
    )


def distillation(family="llama", head="causal", temperature=1.0, hard=0.0, lora=False, weight_column=None, **settings):
    teacher = tiny.model("gpt2" if head == "causal" else family, head, hidden_size=48, **settings).eval()

    def plain(model, records):
        total, count = 0, 0
        for record in records:
            (logits, usual, targets), taught = (reference.alone(net, record, head) for net in (model, teacher))
            at = torch.tensor(record["labels"]) != -100
            rows = [values[:-1][at[1:]] if head == "causal" else values[at] for values in (logits, taught[0].detach())]
            got, wanted = ((values / temperature).log_softmax(-1) for values in rows)
            soft = F.kl_div(got, wanted, log_target=True, reduction="sum") * temperature**2
            weight = record.get(weight_column, 1)
            total, count = total + weight * ((1 - hard) * soft + hard * usual), count + weight * targets
        return total, count

    options = {"distillation_temperature": temperature, "distillation_hard_share": hard, "weight_column": weight_column}
    model = tiny.with_lora(tiny.model(family, head)) if lora else tiny.model(family, head)
    return Case(model, weighted(tiny.examples(LENGTHS, head)), plain, {"teacher": teacher}, options)


def grouped(*names, prefix=()):
    columns = [
        tiny.examples([1 + (length * (1 + 2 * at)) % 5 for length in LENGTHS], seed=at) for at in range(len(names))
    ]
    return [
        {f"{name}_input_ids": [*prefix, *side["input_ids"]] for name, side in zip(names, sides, strict=True)}
        for sides in zip(*columns, strict=True)
    ]


def vectors(encoder, records, name):
    return torch.stack([encoder(torch.tensor([record[f"{name}_input_ids"]]))[0][0].mean(0) for record in records])


def contrast(queries, documents, reduction):
    return F.cross_entropy(queries @ documents.T, torch.arange(len(queries)), reduction=reduction)


class Retriever(nn.Module):
    def __init__(self, from_tokens=False, reduction="mean", **settings):
        super().__init__()
        self.encoder, self.scale = tiny.model("bert", "base", **settings), nn.Parameter(torch.tensor(0.3))
        self.from_tokens, self.reduction = from_tokens, reduction

    def forward(self, pack):
        states = encode_pack(self.encoder, pack)
        sides = [states[name] for name in ("query", "document")]
        queries, documents = (
            torch.stack([tokens.mean(0) for tokens in side.split()]) if self.from_tokens else side.pool()
            for side in sides
        )
        return {"loss": contrast(queries * self.scale, documents, self.reduction)}


def module_negatives(**settings):
    def plain(model, records):
        queries, documents = (vectors(model.encoder, records, name) for name in ("query", "document"))
        shares = torch.tensor([record.get("w", 1.0) for record in records])
        return contrast(queries * model.scale, documents, "none") @ shares, shares.sum()

    records, options = grouped("query", "document"), {}
    if settings.get("reduction") == "none":
        records, options = weighted(records), {"weight_column": "w"}
    return Case(Retriever(**settings), records, plain, options=options)


class InBatchNegatives(Objective):
    sequences, couples_examples = ("query", "document"), True

    def loss(self, states):
        return contrast(0.3 * states["query"].pool(), states["document"].pool(), "none")


def objective_negatives(declared=True, **options):
    def plain(model, records):
        queries, documents = (vectors(model, records, name) for name in ("query", "document"))
        return contrast(0.3 * queries, documents, "sum"), len(records)

    (objective := InBatchNegatives()).couples_examples = declared
    return Case(tiny.model("bert", "base"), grouped("query", "document"), plain, {"objective": objective}, options)


def log_prob(model, ids):
    return -reference.alone(model, {"input_ids": ids})[1]


class Preference(Objective):
    sequences = ("chosen", "rejected")

    def __init__(self, start):
        self.start = start.requires_grad_(False)

    def loss(self, states):
        with torch.no_grad():
            before = encode_pack(self.start, states.pack, head=True)
        chosen, rejected = (
            states[name].sequence_log_probs() - before[name].sequence_log_probs() for name in self.sequences
        )
        return {"loss": -F.logsigmoid(0.1 * (chosen - rejected) - states.column("margin")), "wins": chosen > rejected}


def pairs(lora=False):
    start = tiny.model("gpt2")

    def plain(model, records):
        gains = [
            [
                log_prob(model, ids) - log_prob(start, ids)
                for ids in (record["chosen_input_ids"], record["rejected_input_ids"])
            ]
            for record in records
        ]
        margins = [
            0.1 * (chosen - rejected) - record["margin"]
            for (chosen, rejected), record in zip(gains, records, strict=True)
        ]
        return -F.logsigmoid(torch.stack(margins)).sum(), len(records)

    records = [
        record | {"margin": at / 9} for at, record in enumerate(grouped("chosen", "rejected", prefix=range(9, 15)))
    ]
    return Case(
        tiny.with_lora(tiny.model()) if lora else tiny.model(), records, plain, {"objective": Preference(start)}
    )


class Ranking(Objective):
    """It does not say that it couples the batch."""

    def loss(self, states):
        return -(0.1 * states.sequence_log_probs()).log_softmax(0) * states.column("w")


def coupled_log_probs():
    def plain(model, records):
        scores = torch.stack([-reference.alone(model, record)[1] for record in records])
        return -(0.1 * scores).log_softmax(0) @ torch.tensor([record["w"] for record in records]), len(records)

    return Case(tiny.model(), weighted(tiny.examples(LENGTHS)), plain, {"objective": Ranking()})


def with_token_weights(records):
    return [
        record | {"scale": [0.5 + at % 3 for at in range(len(record["input_ids"]))], "note": "x"} for record in records
    ]


def scaled_tokens(model, records):
    total = 0
    for record in records:
        losses = F.cross_entropy(
            reference.alone(model, record)[0][:-1], torch.tensor(record["labels"][1:]), reduction="none"
        )
        total = total + losses @ torch.tensor(record["scale"][1:])
    return total, sum(label != -100 for record in records for label in record["labels"][1:])


class ScaledTokens(Objective):
    couples_examples = False

    def count(self, example):
        return example.targets

    def loss(self, states):
        assert states.column("note") == ["x"] * len(states.pack)
        return -states.sum(states.token_log_probs() * states.column("scale"))


class ScaledInComputeLoss(PackingTrainer):
    couples_examples = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs = {name: value.to(self.args.device) for name, value in inputs.items()}
        losses = F.cross_entropy(model(**inputs).logits[0, :-1], inputs["labels"][0, 1:], reduction="none")
        return losses @ inputs["scale"][0, 1:] / num_items_in_batch


class ClassWeights(PackingTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, logits = inputs.pop("labels"), model(**inputs).logits
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), torch.tensor([1.0, 7.0]))


def class_weights(head):
    def plain(model, records):
        logits = torch.cat([reference.alone(model, record, head)[0].view(-1, 2) for record in records])
        labels = torch.cat([torch.tensor(record["labels"]).view(-1) for record in records])
        return F.cross_entropy(logits, labels, torch.tensor([1.0, 7.0])) * (labels != -100).sum(), (
            labels != -100
        ).sum()

    return Case(tiny.model("bert", head), tiny.examples(LENGTHS, head), plain, kind=ClassWeights)


class Delegating(PackingTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return F.cross_entropy(model(**inputs).logits[0, :-1], inputs["labels"][0, 1:])


CASES = {
    "weights": weights,
    "distillation": distillation,
    "negatives in a module": module_negatives,
    "negatives in an objective": objective_negatives,
    "pairs": pairs,
    "coupled log-probabilities": coupled_log_probs,
}
VARIANTS = {
    "weighted classes": lambda: weights("bert", "sequence"),
    "weighted tags": lambda: weights("bert", "token"),
    "weighted translations": lambda: weights("t5", "seq2seq"),
    "weighted override": lambda: weights(kind=Delegating),
    "weighted function": lambda: weights(
        "bert", "sequence", compute_loss_func=lambda output, labels, **_: F.cross_entropy(output.logits, labels)
    ),
    "weighted negatives": lambda: module_negatives(reduction="none"),
    "warm and hard": lambda: distillation(temperature=2.0, hard=0.3, lora=True, weight_column="w"),
    "masked teacher": lambda: distillation("roberta", "masked", 2.0, 0.5),
    "translating teacher": lambda: distillation("bart", "seq2seq"),
    "classifying teacher": lambda: distillation("bert", "sequence", 3.0),
    "negatives from tokens": lambda: module_negatives(from_tokens=True),
    "undeclared negatives": lambda: objective_negatives(declared=None),
    "checkpointed negatives": lambda: objective_negatives(gradient_checkpointing=True),
    "pairs with adapters": lambda: pairs(lora=True),
    "a column per token": lambda: Case(
        tiny.model(), with_token_weights(tiny.examples(LENGTHS)), scaled_tokens, {"objective": ScaledTokens()}
    ),
    "a column in compute_loss": lambda: Case(
        tiny.model(), with_token_weights(tiny.examples(LENGTHS)), scaled_tokens, kind=ScaledInComputeLoss
    ),
    "class weights": lambda: class_weights("sequence"),
    "tag weights": lambda: class_weights("token"),
}


@pytest.mark.parametrize("limit", [1000, 12])
@pytest.mark.parametrize("case", CASES)
def test_an_update_is_the_plain_one_at_any_pass_size(case, limit):
    assert_learns_the_plain_way(CASES[case](), limit)


@pytest.mark.parametrize("case", VARIANTS)
def test_variants(case):
    assert_learns_the_plain_way(VARIANTS[case](), 12)


@pytest.mark.parametrize("case", ["weights", "pairs", "a column per token"])
@pytest.mark.parametrize("container", [Dataset.from_list, iter], ids=["arrow", "stream"])
def test_any_dataset_carries_weights_and_columns(case, container):
    def trained(wrap):
        built = (CASES | VARIANTS)[case]()
        options = reference.in_order(BATCH, max_steps=2, max_length=9, overlong="truncate", **built.options)
        reference.trainer(built.model, wrap(built.records), given=built.given, **options).train()
        return reference.weights(built.model)

    assert_equal(trained(container), trained(list))


@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_raw_pairs_are_answers_to_their_prompt(container):
    class Seen(Objective):
        sequences = ("chosen", "rejected")

        def encode(self, record):
            return {"prompt": record["q"], "chosen": record["good"], "rejected": record["bad"], "id": record["id"]}

        def loss(self, states):
            assert states.column("id") == ["first"]
            return {"loss": -states["chosen"].sequence_log_probs(), "short": states["rejected"].target_mask.sum()[None]}

    model, tokenizer = tiny.model(), tiny.tokenizer()
    records = container([{"q": "ab", "good": "xyz", "bad": "w", "id": "first"}])
    metrics = reference.trainer(model, given={"objective": Seen(), "processing_class": tokenizer}).evaluate(records)
    ids = [*tokenizer("abxyz").input_ids, tiny.EOS]
    wanted = reference.alone(model, {"input_ids": ids, "labels": [-100] * 3 + ids[3:]})[1].item()
    assert (metrics["eval_loss"], metrics["eval_short"]) == (pytest.approx(wanted, rel=1e-5), 2)


def test_an_objectives_metrics_are_logged_and_evaluated():
    case = pairs()
    start, model = case.given["objective"].start, copy.deepcopy(case.model)
    gains = [
        [log_prob(model, record[name]) - log_prob(start, record[name]) for name in list(record)[:2]]
        for record in case.records
    ]
    wanted = sum(bool(chosen > rejected) for chosen, rejected in gains) / len(gains)
    trainer = reference.trainer(
        case.model, case.records, given=case.given, **reference.in_order(19, max_tokens_per_forward=40)
    )
    assert 0 < wanted < 1 and trainer.evaluate(case.records)["eval_wins"] == pytest.approx(wanted)
    trainer.train()
    assert reference.logged(trainer, "wins") == pytest.approx([wanted])


def test_evaluating_a_student_reports_its_own_perplexity_and_accuracy():
    case = distillation()
    plain = reference.trainer(case.model, eval_metrics="accuracy").evaluate(case.records)
    taught = reference.trainer(case.model, given=case.given, eval_metrics="accuracy", logits_chunk_tokens=7).evaluate(
        case.records
    )
    assert taught["eval_loss"] != pytest.approx(plain["eval_loss"], rel=0.1)
    assert [taught[f"eval_{name}"] for name in ("perplexity", "accuracy")] == pytest.approx(
        [plain["eval_perplexity"], plain["eval_accuracy"]]
    )


@pytest.mark.parametrize("how", ["teacher", "objective"])
@pytest.mark.parametrize("lora", [False, True])
def test_full_logits_never_exist(how, lora):
    model = tiny.model(vocab_size=20_000)
    given = {"teacher": copy.deepcopy(model)} if how == "teacher" else {"objective": Ranking()}
    data = weighted({"input_ids": record["input_ids"]} for record in tiny.examples([100] * 8))
    trainer = reference.trainer(tiny.with_lora(model) if lora else model, data, given=given, logits_chunk_tokens=50)
    with LargestTensor() as largest:
        trainer.train()
    assert largest.size <= 50 * 20_000
    assert all(weight.grad is None for weight in given.get("teacher", nn.Module()).parameters())


def test_a_pairs_prompt_is_computed_once():
    case, seen = pairs(), []
    reference.watch_ids(case.model, lambda ids: seen.append(ids.numel()))
    reference.trainer(case.model, case.records[:1], given=case.given).train()
    assert seen[-1] == sum(len(case.records[0][f"{name}_input_ids"]) for name in ("chosen", "rejected")) - 6


def test_a_coupled_batch_needs_the_memory_of_one_pass_and_its_embeddings():
    def peak(examples, limit):
        texts = [record["input_ids"] for record in tiny.examples([60] * 2 * examples)]
        records = [
            {"query_input_ids": query, "document_input_ids": document} for query, document in reference.chunks(texts, 2)
        ]
        trainer = reference.trainer(
            model := Retriever(), records, **reference.in_order(examples, max_tokens_per_forward=limit)
        )
        with LiveBytes(model.parameters()) as counter:
            trainer.train()
        return counter.peak

    small, large = peak(4, 240), peak(64, 240)
    assert large < 1.25 * small and peak(64, 10**6) > 5 * large


def test_dropout_draws_are_the_same_when_a_pass_runs_again():
    def gradients(recomputed):
        model, batch = Retriever(hidden_dropout_prob=0.3), grouped("query", "document")[:8]
        with pytest.MonkeyPatch.context() as patch:
            if not recomputed:
                patch.setattr("hf_pack.model.runner.checkpoint", lambda function, *args, **_: function(*args))
            reference.trainer(model, batch, **reference.in_order(8, max_tokens_per_forward=12)).train()
        return reference.weights(model)

    assert_equal(gradients(True), gradients(False))


def test_a_coupled_batch_recovers_from_running_out_of_memory():
    case = module_negatives()
    stock = copy.deepcopy(case.model)
    faults.fail_above(case.model.encoder, 31)
    with pytest.warns(UserWarning, match="out of memory"):
        case.records = [{name: ids * 2 for name, ids in record.items()} for record in case.records]
        assert_learns_the_plain_way(case, 1000, stock=stock)


class Meddling(Retriever):
    """Its documents are encoded by a model that is changed for that call alone."""

    def __init__(self, means):
        super().__init__()
        self.means = means

    def forward(self, pack):
        return {"loss": self.loss(lambda name: encode_pack(self.encoder, pack)[name].pool())}

    def loss(self, pooled):
        queries, embeddings, read = pooled("query"), self.encoder.embeddings, []
        if self.means == "weights":
            (bias := embeddings.LayerNorm.bias).data += 1
            documents = pooled("document")
            bias.data -= 1
        else:
            with embeddings.register_forward_hook(lambda _, __, output: read.append(output) or 2 * output):
                documents = pooled("document")
        return contrast(0.3 * queries, documents, "mean")


@pytest.mark.parametrize("means", ["hook", "weights"])
def test_a_module_that_changes_its_encoder_between_two_calls(means):
    def plain(model, records):
        return model.loss(lambda name: vectors(model.encoder, records, name)) * len(records), len(records)

    with pytest.raises(RuntimeError, match="changed between a pass") if means == "weights" else nullcontext():
        assert_learns_the_plain_way(Case(Meddling(means), grouped("query", "document"), plain), 12)


def test_a_teacher_gets_the_token_types_that_its_student_does_not_read():
    student, teacher = tiny.model("distilbert", "sequence"), tiny.model("bert", "sequence")
    record = {"input_ids": [5, 6, 7, 8], "token_type_ids": [0, 0, 1, 1], "labels": 1}
    got = reference.alone(student, {"input_ids": record["input_ids"], "labels": 1}, "sequence")[0].log_softmax(-1)
    wanted = F.kl_div(got, reference.alone(teacher, record, "sequence")[0].softmax(-1), reduction="sum").item()
    assert reference.trainer(student, [record], given={"teacher": teacher}).train().training_loss == pytest.approx(
        wanted, rel=1e-4
    )


def test_terms_that_count_for_nothing_are_still_learned():
    class SometimesCounted(Objective):
        def count(self, example):
            return len(example.input_ids) > 5

        def loss(self, states):
            return -0.1 * states.sequence_log_probs() * (1 + states.column("label"))

    def plain(model, records):
        total = sum(0.1 * reference.alone(model, record)[1] * (1 + record["label"]) for record in records)
        return total, sum(len(record["input_ids"]) > 5 for record in records)

    records = [record | {"label": at % 2 == 0} for at, record in enumerate(tiny.examples(LENGTHS))]
    assert_learns_the_plain_way(Case(tiny.model(), records, plain, {"objective": SometimesCounted()}), 6)


def test_answers_keep_the_same_part_of_a_long_prompt():
    class Lengths(Objective):
        sequences = ("chosen", "rejected")

        def loss(self, states):
            prompts = [(~states[name].target_mask).sum()[None] for name in self.sequences]
            return {"loss": prompts[0] - prompts[1], "prompt": prompts[0]}

    given = {"objective": Lengths(), "processing_class": tiny.tokenizer()}
    with pytest.warns(UserWarning, match="cut at the front"):
        metrics = reference.trainer(tiny.model(), given=given, max_length=12, overlong="truncate").evaluate(
            [{"prompt": "p" * 30, "chosen": "a", "rejected": "b" * 20}]
        )
    assert (metrics["eval_loss"], metrics["eval_prompt"]) == (0, 6)


def test_an_override_cannot_leave_the_teacher_out():
    with pytest.raises(ValueError, match=r"super\(\).compute_loss"):
        reference.trainer(tiny.model(), tiny.examples(), given={"teacher": tiny.model()}, kind=Delegating).train()


def test_examples_are_held_to_the_teachers_context():
    with pytest.raises(ValueError, match="it has 30 tokens but the model reads at most 16"):
        reference.trainer(
            tiny.model(), tiny.examples([30]), given={"teacher": tiny.model("gpt2", max_position_embeddings=16)}
        ).train()


def test_changed_weights_do_not_resume(tmp_path):
    case = weights()
    reference.trainer(case.model, case.records, output_dir=tmp_path, save_strategy="epoch", **case.options).train()
    changed = [record | {"w": 2 * record["w"]} for record in case.records]
    with pytest.raises(ValueError, match="the training data changed"):
        reference.trainer(tiny.model(), changed, output_dir=tmp_path, **case.options).train(True)


class Averaging(Objective):
    def loss(self, states):
        return -states.sequence_log_probs().mean()


class WithItsOwnLayer(Ranking):
    def __init__(self):
        self.layers = {"head": nn.Linear(2, 2)}


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((1.0, -1.0), "Example 1: its weight.*not negative"),
        ((1.0, float("nan")), "Example 1: its weight"),
        ((1.0, None), "Example 1: its weight"),
        (("a", "b"), "Example 0: its weight"),
        ((0, 0), "No example has a target"),
    ],
)
def test_bad_weights_are_refused(values, message, container):
    with pytest.raises(ValueError, match=message):
        reference.trainer(
            tiny.model(), container([{"input_ids": [5, 6], "w": value} for value in values]), weight_column="w"
        )


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (dict, {"weight_column": "weight"}, "no such column"),
        (dict, {"distillation_temperature": 2}, "need PackingTrainer.teacher"),
        (lambda: {"teacher": tiny.model()}, {"distillation_hard_share": 2}, "from 0 to 1"),
        (lambda: {"teacher": tiny.model(vocab_size=100)}, {}, "share a tokenizer"),
        (lambda: {"teacher": tiny.model("bert", "masked")}, {}, "the teacher for masked"),
        (lambda: {"teacher": tiny.model(), "objective": Ranking()}, {}, "objective and teacher"),
        (lambda: {"objective": Ranking}, {}, "an instance"),
        (lambda: {"objective": Ranking()}, {"label_smoothing_factor": 0.1}, "does not reach an Objective"),
        (lambda: {"objective": Averaging()}, {}, "one value for each of the .* examples"),
        (lambda: {"objective": WithItsOwnLayer()}, {}, "only the model's parameters are trained"),
        (lambda: {"objective": InBatchNegatives()}, {}, "no query_input_ids"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(given, options, message):
    model = tiny.model()
    before = reference.weights(model)
    with pytest.raises(ValueError, match=message):
        reference.trainer(model, weighted(tiny.examples()), given=given(), **options).train()
    assert_equal(reference.weights(model), before, 0)


def test_weights_need_a_loss_per_example_where_the_batch_stays_whole():
    with pytest.raises(ValueError, match="Return a loss per example"):
        (model := Retriever()).couples_examples = True
        reference.trainer(model, weighted(grouped("query", "document")), weight_column="w").train()
