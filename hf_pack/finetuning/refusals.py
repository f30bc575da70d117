"""Flags that would do nothing, and models and data that do not suit the command's task."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from hf_pack.arguments import PackingArguments
from hf_pack.core.options import PackingOptions
from hf_pack.data.parse import is_tokenised
from hf_pack.data.shapes import LABEL, TEXT, normal_name
from hf_pack.model.inspection import looks_ahead

# Flags, and the one without which each would do nothing.
_NEEDS = {"eval_dataset_split": "eval_dataset"} | dict.fromkeys(
    ["dataset_config", "dataset_split", "streaming", "encoding"], "dataset"
)
_NEEDS |= {"stream_buffer_size": "streaming"} | dict.fromkeys(
    ["merge", "push_to_hub", "resume_from_checkpoint"], "do_train"
)
_NEEDS |= dict.fromkeys(
    ["eval_dataset", "eval_metrics", "eval_on_start", "predict_with_generate", "metric_for_best_model"], "do_eval"
)
OF_EVALUATION = {"do_eval", *(name for name, needed in _NEEDS.items() if needed == "do_eval")}
_NOT_HERE = {"do_predict": "In a script, call trainer.save_predictions"}
_NOT_HERE |= dict.fromkeys(
    ["mlm_probability", "eval_mlm_probability", "mask_replace_prob", "random_replace_prob"],
    "For a masked LM, use examples/protein_mlm.py",
)
_NOT_HERE |= dict.fromkeys(["label_column", "text_pair_column"], "For a classifier, use examples/classify.py")
_NOT_A_GENERATOR = (
    "{} {}, so it cannot be trained to write. For a classifier use examples/classify.py, and for a masked LM "
    "examples/protein_mlm.py. hf-pack train makes a reward model of it, given preference pairs."
)


def refuse_idle_flags(flags: object, args: PackingArguments) -> None:
    defaults = vars(type(flags)) | vars(PackingOptions)
    values = args._flags | {"resume_from_checkpoint": args.resume_from_checkpoint}
    needs = _NEEDS | {name: "predict_with_generate" for name in values if name.startswith("generation_")}
    for name, needed in needs.items():
        if values.get(name) not in (None, False, defaults.get(name)) and not values[needed]:
            without = f"with --{needed} false" if needed.startswith("do_") else f"without --{needed}"
            raise ValueError(f"--{name} does nothing {without}. Remove it, or change that.")
    if args.do_eval and not values["do_eval"]:  # the stock arguments have turned it on again
        raise ValueError("--eval_strategy and --eval_steps do nothing with --do_eval false. Remove either.")
    if not (args.do_train or args.do_eval):
        raise ValueError("With --do_train false and --do_eval false there is nothing to do. Remove either.")
    for name, instead in _NOT_HERE.items():
        if values[name] not in (None, False, defaults.get(name)):
            raise ValueError(f"--{name} does nothing here. {instead}.")


def refuse_model_that_cannot_generate(name: str, config: Any) -> None:
    """Loaded as a language model, it would lose its own head, and perhaps get a random one."""
    if head := re.search(
        r"For\w*(Classification|QuestionAnswering|MultipleChoice|MaskedLM)", str(config.architectures)
    ):
        raise ValueError(_NOT_A_GENERATOR.format(name, f"has a head {head[0]}"))
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not (
        config.is_encoder_decoder or getattr(config, "is_decoder", False)
    ):
        raise ValueError(_NOT_A_GENERATOR.format(name, "is an encoder"))


def refuse_labelled_texts(record: Mapping[str, Any], args: PackingArguments) -> None:
    """A text's label would be left out. Among other spare columns, a `category` is no label."""
    if args.prompt_column or args.messages_column:
        return
    record = {name: value for name, value in record.items() if name not in (args.unused_columns or ())}
    texts = [name for name in record if normal_name(name) in TEXT]
    others = [name for name in record if name not in texts and normal_name(name) not in ("id", "idx", "index")]
    labels = [name for name in others if normal_name(name) in (LABEL if len(others) == 1 else LABEL[:2])]
    if texts and labels and not is_tokenised(record) and labels[0] != args.weight_column:
        raise ValueError(
            f"The data has texts with a {labels[0]!r}, which a language model would not be trained on. To have it "
            f"write the label, pass --prompt_column {texts[0]} --completion_column {labels[0]}; to train on the texts "
            f"alone, --text_column {texts[0]}. For a classifier, use examples/classify.py."
        )


def refuse_looking_ahead(name: str, model: nn.Module) -> None:
    """It would see each token that it is to predict."""
    if looks_ahead(model):
        raise ValueError(_NOT_A_GENERATOR.format(name, "reads its text in both directions"))
