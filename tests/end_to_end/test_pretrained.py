"""Real weights and real tokenizers. The sentences are model-written."""

import pytest
import reference
import tiny
import torch
import transformers
from data.test_records import CHAT, read
from objectives.test_preference import assert_follows_trl
from peft import LoraConfig, get_peft_model
from reference import exhaustive

from hf_pack import DataCollatorForPacking, verify_packing

pytestmark = pytest.mark.pretrained

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODERNBERT = "answerdotai/ModernBERT-base"
SENTENCES = [
    "The ferry leaves at noon.",
    "Bread rises faster in a warm kitchen, so keep an eye on the dough.",
    "Rain again.",
    "Nobody had oiled the gate in years, and it announced every visitor long before the bell did.",
    "Seven is prime.",
    "The library closes early on the first Monday of each month.",
]
PROTEINS = ["MKVLAAGIVGLLLAQ", "MSTNPKPQRKTKRNTNRRPQDVKFPGG", "MAL", "MGDVEKGKKIFIMKCSQCHTVEK"]


def load(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error)[:80]}")


def first_layers(name, head, count):
    config = load(transformers.AutoConfig, name)
    config.num_hidden_layers = count
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:count]
    torch.manual_seed(0)
    return load(tiny.HEADS[head], name, config=config, dtype="float32")


def assert_takes_the_fastest_path(model):
    report = verify_packing(model)
    assert report.exact and report.kernel == "SDPA per example" and report.strategy.split_head, report


@pytest.mark.parametrize(
    ("name", "head"),
    [
        (SMOLLM, "causal"),
        ("facebook/esm2_t6_8M_UR50D", "masked"),
        *exhaustive(
            ("FacebookAI/xlm-roberta-base", "masked"), (MODERNBERT, "masked"), ("google-t5/t5-small", "seq2seq")
        ),
    ],
)
def test_a_pretrained_model_matches_its_examples_alone(name, head):
    large = name == MODERNBERT or "xlm" in name
    model = first_layers(name, head, 2) if large else load(tiny.HEADS[head], name, dtype="float32")
    tokenizer = load(transformers.AutoTokenizer, name)
    texts = PROTEINS if "esm" in name else SENTENCES[:3]
    if name == MODERNBERT:
        texts = [*texts, " ".join(SENTENCES * 2)]  # past its window
    examples = [{"input_ids": list(ids), "labels": list(ids)} for ids in tokenizer(texts)["input_ids"]]
    for example in examples[:2] if head == "masked" else ():
        example["input_ids"][2] = tokenizer.mask_token_id
    with torch.no_grad():
        wanted = reference.all_logits(model, examples, head)
        reference.assert_equal(model(**DataCollatorForPacking(model=model)(examples)).logits, wanted, 2e-3)
    assert_takes_the_fastest_path(model)
    if name == SMOLLM:  # without kernels for bf16, each layer's backward takes seconds
        model = first_layers(name, head, 2)
    if "xlm" not in name:  # and this one's head takes minutes
        assert_takes_the_fastest_path(model.to(torch.bfloat16))


@pytest.mark.exhaustive
def test_pythia_packs_in_fp16_where_its_eager_attention_overflows():
    report = verify_packing(load(transformers.AutoModelForCausalLM, "EleutherAI/pythia-160m", dtype="float16"))
    assert report.packed and report.reason is None and 0 < report.error <= report.tolerance < 0.01


def test_ratio_one_reproduces_the_padded_trainer_on_smollm():
    tokenizer = load(transformers.AutoTokenizer, SMOLLM)
    examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer(SENTENCES)["input_ids"]]
    options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "optim": "adamw_torch", "learning_rate": 1e-3}

    def model():
        return get_peft_model(first_layers(SMOLLM, "causal", 3), LoraConfig(r=16, target_modules="all-linear"))

    stock = transformers.Trainer(
        model(), reference.stock_arguments(**options), transformers.DataCollatorForSeq2Seq(tokenizer), examples
    )
    stock.train()
    (ours := reference.trainer(model(), examples, packing_ratio=1, **options)).train()
    assert len(reference.logged(ours)) == 6 and reference.logged(ours) == pytest.approx(
        reference.logged(stock), rel=1e-3
    )


def test_smollms_template_gives_the_replies_as_targets():
    tokenizer = load(transformers.AutoTokenizer, SMOLLM)
    text, targets = read({"messages": CHAT}, tokenizer)
    assert text == tokenizer.apply_chat_template(CHAT, tokenize=False) and targets == [
        "hi<|im_end|>",
        "say hi<|im_end|>",
    ]


def test_dpo_follows_trls_curve_on_smollm():
    def build():
        return get_peft_model(first_layers(SMOLLM, "causal", 3), LoraConfig(r=8, target_modules="all-linear"))

    records = [
        {"prompt": f"{at} + {at} is", "chosen": f" {2 * at}.", "rejected": " not known to me."} for at in range(12)
    ]
    assert_follows_trl(build, load(transformers.AutoTokenizer, SMOLLM), records, 0.1, 2e-3)
