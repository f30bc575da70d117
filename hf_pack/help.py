"""The screen of `hf-pack train --help`, and what a mistaken flag may have meant. It imports nothing heavy."""

from collections.abc import Collection

from hf_pack.core.text import near_spelling

TASKS = ("causal", "masked", "seq2seq", "sequence", "token")
TRAINED_TASKS = (*TASKS, "classification", "regression")  # the last two say how a sequence's labels are meant
DTYPES = ("float32", "bfloat16", "float16")
TRAIN = """\
usage: hf-pack train [run.yaml] --model_name_or_path MODEL --dataset FILE --output_dir FOLDER [flags]

Finetunes a model on chats, prompts, texts, images, preference pairs, labelled texts or tagged words, and evaluates it
before and after. A YAML file may hold any flag as a key.

  --model_name_or_path NAME        a hub name or a folder; --model_revision picks a version
  --dataset FILE ...               JSONL, JSON, CSV, Parquet, text, FASTA, CoNLL, or a hub name
  --output_dir FOLDER              default: outputs/finetune
  --task NAME                      causal, sequence, regression, token or masked, where the data leaves a doubt
  --text_column, --label_column, --prompt_column, --completion_column NAME   where a name is not recognised
  --chat_template chatml           or a Jinja file, for a base model that has no template
  --held_out N                     a count or a share; default: a tenth, at most 500. Or --eval_dataset FILE
  --max_examples N                 use a sample, for a quick try

  --num_train_epochs N             default: 1, and 3 for labels
  --learning_rate RATE             default: 3e-4 with LoRA and 5e-5 without; less for preference pairs
  --per_device_train_batch_size N  default: chosen by the size of the data
  --early_stopping_patience N      stop after N evaluations that are no better, and keep the best model
  --lora_r N                       default: 16. --no_lora trains all weights; --lora_config takes any other field
  --load_in_4bit                   QLoRA, for a model that does not fit otherwise
  --merge                          also save a model that stands alone; --save_dtype sets its precision
  --resume_from_checkpoint true    go on from the last checkpoint, such as the one that Ctrl-C saves

--help all lists every flag. Afterwards: hf-pack chat, predict, evaluate or merge FOLDER.
"""
ELSEWHERE = {  # what TRL, axolotl, LLaMA-Factory, unsloth and transformers' own scripts call them
    "model_name_or_path": ("base_model", "model", "model_name"),
    "model_revision": ("revision", "revision_of_model"),
    "dataset": ("datasets", "dataset_name", "data", "train_file", "train_dataset", "dataset_path"),
    "dataset_config": ("dataset_config_name",),
    "dataset_split": ("dataset_train_split", "split"),
    "eval_dataset": ("validation_file", "test_datasets", "test_dataset", "val_dataset"),
    "eval_dataset_split": ("dataset_test_split",),
    "held_out": ("val_set_size", "val_size", "test_size", "eval_size", "validation_split_percentage"),
    "max_examples": ("max_samples", "max_train_samples", "limit"),
    "streaming": ("dataset_streaming",),
    "text_column": ("dataset_text_field", "text_column_name"),
    "label_column": ("label_column_name",),
    "chat_template": ("chat_template_path", "template"),
    "max_length": ("sequence_len", "max_seq_length", "max_seq_len", "cutoff_len", "block_size"),
    "packing_ratio": ("packing", "sample_packing"),
    "completion_only_loss": ("assistant_only_loss", "train_on_inputs", "train_on_prompt"),
    "per_device_train_batch_size": ("micro_batch_size", "batch_size", "train_batch_size"),
    "per_device_eval_batch_size": ("eval_batch_size",),
    "num_train_epochs": ("num_epochs", "epochs"),
    "learning_rate": ("lr",),
    "lr_scheduler_type": ("lr_scheduler",),
    "optim": ("optimizer",),
    "warmup_steps": ("warmup_ratio",),
    "eval_strategy": ("evaluation_strategy",),
    "early_stopping_patience": ("early_stopping", "early_stopping_steps", "patience"),
    "lora": ("adapter", "use_peft", "finetuning_type"),
    "lora_r": ("lora_rank", "rank"),
    "lora_target_modules": ("lora_target", "target_modules", "lora_target_linear"),
    "load_in_4bit": ("quantization_bit", "qlora"),
    "merge": ("merge_lora",),
    "vision_tower": ("freeze_vision_tower", "freeze_vit", "finetune_vision_layers"),
    "processor_kwargs": ("image_max_pixels", "max_pixels", "image_size"),
    "teacher": ("teacher_model", "teacher_model_name_or_path"),
    "objective": ("rl", "loss_type"),
    "preference_beta": ("beta", "rl_beta", "pref_beta"),
    "output_dir": ("output", "export_dir"),
    "output": ("output_file", "output_dir"),
    "max_new_tokens": ("max_tokens",),
}


def suggestion(name: str, known: Collection[str], dashes: str = "") -> str:
    """A sentence, if `name` is another tool's name for one of ours or a near spelling. Otherwise nothing."""
    renamed = (ours for ours, theirs in ELSEWHERE.items() if name.replace("-", "_") in theirs and ours in known)
    if ours := next(renamed, None):
        return f" Here that is {dashes}{ours}."
    return f" Did you mean {dashes}{near}?" if (near := near_spelling(name, known)) else ""
