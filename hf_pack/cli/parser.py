"""The flags of every command but `train`, whose own need transformers. It imports nothing heavy."""

import argparse
from collections.abc import Sequence
from typing import Any

from hf_pack import __version__
from hf_pack.help import DTYPES, TASKS, suggestion

COLUMNS = ("text", "text_pair", "prompt", "completion", "messages", "image")
COMMANDS = {
    "train": "Finetune a model on a file.",
    "chat": "Talk to a model. Each line of the input is one message.",
    "predict": "Add a model's predictions to the rows of a file.",
    "evaluate": "Give a run's metrics on a file, or on the part that it held out.",
    "merge": "Make a model that stands alone of an adapter or a checkpoint.",
    "fit": "Say what fits on a card, from the model's config alone.",
    "profile": "Say what packing saves on a dataset.",
    "check": "Say whether a model's packs equal its examples run alone.",
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    description = "Finetuning with exact sequence packing. hf-pack COMMAND --help lists a command's flags."
    parser = argparse.ArgumentParser("hf-pack", description=description)
    parser.add_argument("--version", action="version", version=f"hf-pack {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, text in COMMANDS.items():
        usage = f"hf-pack {name} {_USAGE.get(name, '')} [flags]"
        command = commands.add_parser(name, help=text, description=text, usage=usage, allow_abbrev=False)
        if name != "train":
            _FLAGS[name](command)
            command.add_argument(
                "--trust_remote_code", action="store_true", help="allow code from the model's repository"
            )
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        hint = suggestion(words[0], COMMANDS) or f" Choose from {', '.join(COMMANDS)}."
        raise ValueError(f"{words[0]!r} is no command.{hint}")
    flags, unknown = parser.parse_known_args([_with_underscores(word) for word in words] or ["--help"])
    if unknown:
        name, command = unknown[0].partition("=")[0], commands.choices[flags.command]
        known = [option[2:] for action in command._actions for option in action.option_strings]
        hint = suggestion(name.lstrip("-"), known, "--") or f" hf-pack {flags.command} --help lists them."
        raise ValueError(f"{name} is no flag of hf-pack {flags.command}.{hint}")
    return flags


def _with_underscores(word: str) -> str:
    """`--output-dir` is `--output_dir`, as in `hf-pack train`."""
    name, sign, value = word.partition("=")
    start = "--no-" if name.startswith("--no-") else "--"
    return start + name.removeprefix(start).replace("-", "_") + sign + value if name.startswith("--") else word


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _adder(command: argparse.ArgumentParser) -> Any:
    """Adds a flag whose value has a short name in the help."""

    def add(*names: str, **options: Any) -> None:
        is_plain = names[0].startswith("--") and not options.keys() & {"action", "choices", "metavar"}
        options |= {"metavar": "N" if "type" in options else "NAME"} if is_plain else {}
        command.add_argument(*names, **options)

    return add


def _of_a_saved_model(command: argparse.ArgumentParser, runs: bool = True) -> None:
    add = _adder(command)
    add("model", metavar="FOLDER", help="an adapter, a checkpoint or a whole model; or a hub name")
    add("--use_cpu", action="store_true", help="though there is a GPU")
    if runs:
        add("--dtype", choices=DTYPES, help="to compute in (default: as in training, on that kind of device)")
        add("--load_in_4bit", action="store_true", help="to save memory; an adapter that was trained so needs no flag")
        add("--chat_template_kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
        name = "generation_max_new_tokens"
        add("--max_new_tokens", f"--{name}", dest=name, type=_positive, help="the most tokens of a reply")


def _of_data(command: argparse.ArgumentParser, required: bool) -> None:
    add = _adder(command)
    default = "" if required else " (default: what the run held out)"
    add("--dataset", metavar="FILE", required=required, help=f"a file, a glob, a folder or a hub name{default}")
    add("--dataset_config", help="the configuration of a hub dataset")
    add("--dataset_split", help="the split of a folder or a hub dataset")
    add("--encoding", help="of files that are not Unicode, such as cp1252")
    for column in COLUMNS:
        add(f"--{column}_column", help="default: as in training")
    add("--fetch_image_urls", action="store_true", help="download the images that records give as URLs")
    add("--max_length", type=_positive, help="default: as in training")
    add("--overlong", choices=("auto", "truncate", "split", "error"), help="what to do with a longer example")


def _chat(command: argparse.ArgumentParser) -> None:
    _of_a_saved_model(command)
    add = _adder(command)
    add("--system", metavar="TEXT", help="a system message")
    add("--temperature", type=float, default=0.0, help="above 0, replies are sampled (default: the likeliest tokens)")
    add("--seed", type=int, default=0, help="for sampling")


def _predict(command: argparse.ArgumentParser) -> None:
    _of_data(command, required=True)
    command.add_argument("--output", metavar="FILE", required=True, help="CSV, JSONL or Parquet, by its name")
    _of_a_saved_model(command)


def _evaluate(command: argparse.ArgumentParser) -> None:
    _of_data(command, required=False)
    add = _adder(command)
    add("--label_column", help="default: as in training")
    add("--unused_columns", nargs="+", help="columns to leave out, though they hold text")
    add("--json", action="store_true", help="print all figures as JSON, named as in the Trainer")
    add("--eval_metrics", nargs="+", help="default: the run's")
    add("--predict_with_generate", action="store_true", default=None, help="also generate replies, and score them")
    add("--ref_model", metavar="MODEL", help="of DPO and IPO (default: the run's)")
    add("--teacher", metavar="MODEL", help="default: the run's")
    _of_a_saved_model(command)


def _merge(command: argparse.ArgumentParser) -> None:
    command.add_argument("--output_dir", metavar="OUT", required=True, help="the folder to write")
    command.add_argument("--save_dtype", "--dtype", choices=DTYPES, help="default: one that keeps what was learned")
    _of_a_saved_model(command, runs=False)


def _of_a_report(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON instead of text")
    command.add_argument("--task", choices=TASKS, help="default: read from the model or the tokenizer")


def _of_images(command: argparse.ArgumentParser) -> None:
    command.add_argument("--processor_kwargs", metavar="JSON", help="settings of the processor, for images")
    command.add_argument(
        "--fetch_image_urls", action="store_true", help="download the images that records give as URLs"
    )


def _of_a_sample(command: argparse.ArgumentParser, purpose: str) -> None:
    add = _adder(command)
    add("--dataset", metavar="FILE", help=purpose)
    add("--unused_columns", nargs="+", help="columns to leave out, though they hold text")
    for column in COLUMNS:
        add(f"--{column}_column")
    _of_images(command)


def _fit(command: argparse.ArgumentParser) -> None:
    add = _adder(command)
    add("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    add("--memory_limit", default="24GB", help="the card's memory (default: 24GB)")
    add("--cards", type=_positive, default=1, help="how many there are; it then says how to spread the model")
    add("--max_length", type=_positive, help="the longest example (default: 2048)")
    add("--method", default="lora", choices=("full", "lora", "qlora"), help="the one to try first (default: lora)")
    add("--compare", action=argparse.BooleanOptionalAction, default=True, help="show all methods")
    add("--checkpointing", action=argparse.BooleanOptionalAction, default=True, help="for the size of a pass")
    add("--lora_r", type=_positive, default=16)
    add("--lora_dropout", type=float, default=0.0)
    add("--optim", default="adamw_torch", help="as in TrainingArguments, such as paged_adamw_8bit")
    add("--device", default="cuda", choices=("cuda", "cpu"), help="to estimate for (default: cuda)")
    add("--dtype", default="bfloat16", choices=DTYPES)
    add("--min_length", type=_positive, help="the shortest examples, if there are many of them")
    add("--tokens", type=_positive, help="break memory down at this pass size")
    add("--vision_tower", choices=("frozen", "lora", "full"), help="as in hf-pack train (default: frozen)")
    _of_a_sample(command, "take the longest example and the largest images from this data")
    _of_a_report(command)


def _profile(command: argparse.ArgumentParser) -> None:
    add = _adder(command)
    add("data", metavar="FILE", help="a file, a glob, a folder or a hub name")
    add("--tokenizer", "--model_name_or_path", metavar="MODEL", help="not needed for tokenised data")
    add("--batch_size", type=_positive, default=8, help="rows per batch (default: 8)")
    add("--max_length", type=_positive, help="default: nothing is cut, and the row is profiled")
    add("--preview", type=_positive, nargs="?", const=3, help="show examples with their targets marked")
    add("--plot", metavar="FILE.png", help="draw the histogram and the ratios")
    add("--gradient_accumulation_steps", type=_positive, default=1, help="for shared prefixes")
    add("--packing_ratio", help="for shared prefixes (default: 1)")
    add("--split", default="train")
    add("--name", help="the configuration of a hub dataset")
    add("--format", help="such as csv, where the file's extension does not say")
    add("--encoding", help="of files that are not Unicode, such as cp1252")
    add("--chat_template_kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
    add("--separate_turns", action=argparse.BooleanOptionalAction, help="default: where needed")
    add("--unused_columns", nargs="+", help="columns to leave out, though they hold text")
    for column in COLUMNS:
        add(f"--{column}_column")
    _of_images(command)
    _of_a_report(command)


def _check(command: argparse.ArgumentParser) -> None:
    add = _adder(command)
    add("model", metavar="MODEL", help="a hub name or a folder, of a model or an adapter")
    add("--dtype", default="float32", choices=DTYPES)
    add("--device", help="default: the GPU, if there is one")
    _of_a_sample(command, "also read every record of this data, and compare a pack of its first")
    _of_a_report(command)


_FLAGS = {"chat": _chat, "predict": _predict, "evaluate": _evaluate, "merge": _merge}
_FLAGS |= {"fit": _fit, "profile": _profile, "check": _check}
_USAGE = {
    "chat": "FOLDER",
    "predict": "FOLDER --dataset FILE --output FILE",
    "evaluate": "FOLDER [--dataset FILE]",
    "merge": "FOLDER --output_dir OUT",
    "fit": "MODEL",
    "profile": "FILE --tokenizer MODEL",
    "check": "MODEL",
}
