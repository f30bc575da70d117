"""A script's flags, from the command line and from a config file, and the file that repeats its run.

A value in the file stays the text that was written, as on the command line. Only inside an object, which is handed to
a library as it is, do numbers and truth values mean what YAML says.
"""

import argparse
import json
import os
import re
import shlex
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml
from accelerate.utils import parse_flag_from_env
from peft import LoraConfig
from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from hf_pack import __version__
from hf_pack.arguments import COMMAND, CONFIG_TEXT, without_secrets
from hf_pack.core.machine import has_bf16, idle_cores, launched_with_a_precision
from hf_pack.core.options import PackingOptions
from hf_pack.core.progress import is_first_process
from hf_pack.data.files import FORMATS
from hf_pack.help import suggestion
from hf_pack.trainer.earlier import RESUMED_CONFIG, RUN_CONFIG, holds_a_run
from hf_pack.trainer.refusals import UNLISTED
from hf_pack.training.loaders import LEAST_BATCH

_EVERYDAY = ("output_dir", "num_train_epochs", "learning_rate", "per_device_train_batch_size", "resume_from_checkpoint")
_CONFIGS = (".yaml", ".yml", ".json")
_LORA_FIELDS = {field.name for field in fields(LoraConfig)} - {"revision", "task_type"}
_ALWAYS_SAVED = {"output_dir", "learning_rate", "lr_scheduler_type", "optim", "seed", "num_train_epochs", "max_steps"}
_ALWAYS_SAVED |= {"per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "fp16"}
_KINDS = {int: "a whole number", float: "a number", str: "text"}
_NEVER_SAVED = ("resume_from_checkpoint", "local_rank")
_PATHS = {
    "model_name_or_path",
    "dataset",
    "eval_dataset",
    "chat_template",
    "ref_model",
    "teacher",
    "load",
    "score",
    "output_dir",
}
_MAY_BE_LISTS = ("report_to", "fsdp", "debug", "optim_target_modules")  # though their flags take one word
_OBJECTS = {*TrainingArguments._VALID_DICT_FIELDS, "chat_template_kwargs", "lora_config", "processor_kwargs"}
_YES_OR_NO = {"true": "yes", "on": "yes", "false": "no", "off": "no"}
MAX_BYTES = 2**17  # of a config file
MAX_NESTING = 32
MAX_VALUES = 2**16  # with every alias written out
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"

Node = TypeVar("Node")


def parse(
    flags: type,
    arguments: type,
    defaults: Mapping[str, object],
    words: Sequence[str] | None = None,
    program: str | None = None,
) -> tuple[Any, Any]:
    """The command line overrides the file of `--config`, which overrides `defaults`. That file may also come first.

    A method `implied(values, given)` of `flags` may return values for flags that are not given.
    """
    if words is None:  # as HfArgumentParser does
        beside = Path(sys.argv[0]).with_suffix(".args")
        words = [*(beside.read_text().split() if beside.is_file() else ()), *sys.argv[1:]]
    words = ["--config", *words] if words and not words[0].startswith("-") else list(words)
    usage = "%(prog)s [run.yaml] [--flag VALUE ...]. --help lists the flags."
    parser = HfArgumentParser((flags, arguments), prog=program, usage=usage, allow_abbrev=False)
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest != "help"}
    if asked := [at for at, word in enumerate(words) if word in ("-h", "--help", "--help=all")]:
        everything = words[asked[0]] == "--help=all" or words[asked[0] + 1 :][:1] == ["all"]
        print(_help(parser.prog, flags, actions, defaults, everything))
        sys.exit()
    first = HfArgumentParser(_Hardware, add_help=False, allow_abbrev=False)
    first.set_defaults(**dict.fromkeys(["bf16", "fp16", "tf32", "use_cpu"]))  # None: not given
    typed = {name: value for name, value in vars(first.parse_known_args(words)[0]).items() if value is not None}
    filed = {}
    if "config" not in actions:
        parser.add_argument("--config", metavar="FILE", help="YAML or JSON with any of these flags as keys")
        filed = _read_flags(Path(typed.pop("config")), actions) if "config" in typed else {}
    if typed.get("bf16") or typed.get("fp16"):
        filed = {name: value for name, value in filed.items() if name not in ("bf16", "fp16")}
    on_cpu = not torch.accelerator.is_available()  # several processes and bf16 on a CPU both need use_cpu
    has_engine = (filed | typed).get("deepspeed") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    machine = {"use_cpu": on_cpu and not has_engine, "dataloader_pin_memory": not on_cpu}
    settings = {"logging_steps": 10} | machine | dict(defaults) | filed
    if (settings | typed)["use_cpu"] and (threads := idle_cores()):
        torch.set_num_threads(threads)
    for name in filed:
        actions[name].required = False
    parser.set_defaults(**settings | _precision(settings | typed, on_cpu))
    namespace, unknown = parser.parse_known_args(words)
    if unknown:
        raise ValueError(_of_an_unknown_word(unknown[0].partition("=")[0], actions))
    values = vars(namespace)
    _refuse_endless_numbers(values)
    given = {*filed, *_typed(parser, words)}
    if "eval_steps" in given and values["eval_steps"] and "eval_strategy" not in {*given, *defaults}:
        values["eval_strategy"] = "steps"  # the stock arguments would not evaluate at all
    implied = flags.implied(values, given) if hasattr(flags, "implied") else {}
    values |= {name: value for name, value in implied.items() if name not in given}
    script_flags, args = (
        kind(**{field.name: values[field.name] for field in fields(kind) if field.init}) for kind in (flags, arguments)
    )
    args._flags = {
        name: value
        for name, value in values.items()
        if name in actions and name not in _NEVER_SAVED and machine.get(name, MISSING) != value
    }
    args._script_defaults = {"logging_steps", *defaults}
    args._given = given
    args._program = program
    if "per_device_train_batch_size" not in given and getattr(args, "packing_ratio", 1) is None:
        setattr(args, LEAST_BATCH, args.per_device_train_batch_size)
    return script_flags, args


def change_defaults(args: TrainingArguments, defaults: Mapping[str, object]) -> None:
    """For those that depend on the data. They must be ones that the arguments take as they come."""
    changed = {name: value for name, value in defaults.items() if name not in args._given}
    vars(args).update(changed)
    args._flags |= changed
    if hasattr(args, LEAST_BATCH):
        setattr(args, LEAST_BATCH, args.per_device_train_batch_size)


def _as_launched(program: str | None, processes: int) -> str:
    script = program or shlex.quote(sys.argv[0])
    if processes > 1:
        return f"accelerate launch --num_processes {processes} {script.replace('hf-pack ', '-m hf_pack ')}"
    return program or f"python {script}"


def _help(
    program: str, flags: type, actions: Mapping[str, argparse.Action], defaults: Mapping[str, object], everything: bool
) -> str:
    def described(name: str) -> str:
        action = actions[name]
        default, text = defaults.get(name, action.default), (action.help or "").replace("%%", "%")
        choices = list(map(str, action.choices or ()))
        text += f" One of: {', '.join(choices)}." if 0 < len(choices) < 9 else ""
        if default not in (None, False) and "default" not in text.lower():
            text += f" Default: {_plain(default, False)}."
        return textwrap.fill(f"{f'--{name}':31} {text.strip()}", 120, initial_indent="  ", subsequent_indent=" " * 34)

    ours = [field.name for field in fields(flags) if field.init]
    packing = [field.name for field in fields(PackingOptions) if field.name in actions]
    others = [name for name in reversed(list(actions)) if name not in (*ours, *packing, *UNLISTED)]
    groups = {"Flags": ours, "Packing, data and evaluation": packing, "Those of the Trainer": others}
    if not everything:
        groups = {"Flags": [*ours, *(name for name in _EVERYDAY if name in others)]}
    parts = [f"{title}:\n" + "\n".join(map(described, names)) for title, names in groups.items() if names]
    usage = f"usage: {program} [run.yaml] [--flag VALUE ...]"
    return "\n\n".join([usage, *parts, *([] if everything else ["--help all lists every flag."])])


@dataclass
class _Hardware:
    """The flags that have to be known before the arguments are made."""

    config: str | None = None
    deepspeed: str | None = None
    bf16: bool = False
    fp16: bool = False
    tf32: bool = False
    use_cpu: bool = False


def _typed(parser: argparse.ArgumentParser, words: Sequence[str]) -> set[str]:
    """The flags on the command line, also where they say what the default is."""
    unset = argparse.Namespace(**{action.dest: MISSING for action in parser._actions})
    return {name for name, value in vars(parser.parse_known_args(words, unset)[0]).items() if value is not MISSING}


def _precision(given: Mapping[str, object], on_cpu: bool) -> dict[str, bool]:
    is_chosen = given.get("tf32") or "bf16" in given or "fp16" in given
    if given["use_cpu"] or on_cpu or is_chosen or launched_with_a_precision():
        return {}
    name, why = ("bf16", "") if has_bf16() else ("fp16", ", as this GPU has no bf16")
    if is_first_process():
        print(f"hf_pack: no precision was given, so computing in {name}{why}. For fp32, pass --{name} false.")
    return {name: True}


def _refuse_endless_numbers(values: Mapping[str, object]) -> None:
    for name, value in values.items():
        is_whole = isinstance(value, int) and abs(value) >= 2**63
        if is_whole or (isinstance(value, float) and value != value):
            raise ValueError(f"{name} must be a number{' of at most 18 digits' if is_whole else ', not nan'}.")


def _of_an_unknown_word(word: str, actions: Mapping[str, argparse.Action]) -> str:
    if not word.startswith("-"):
        advice = (
            "A config file comes first, or after --config" if word.endswith(_CONFIGS) else "Quote a value with spaces"
        )
        return f"{word!r} follows no flag that takes it. {advice}."
    return f"{word} is no flag of this script.{_hint(word.lstrip('-'), actions, '--') or ' --help all lists them.'}"


def _hint(name: str, actions: Mapping[str, argparse.Action], dashes: str = "") -> str:
    field = name.replace("-", "_").removeprefix("peft_")
    field = field if field in _LORA_FIELDS else field.removeprefix("lora_")
    hint = suggestion(name, actions.keys() - UNLISTED, dashes)
    if field in _LORA_FIELDS and "lora_config" in actions and not hint.startswith(" Here"):
        return f" It is a field of LoraConfig, so it goes in {dashes}lora_config, as in '{{\"{field}\": ...}}'."
    return hint


def save(flags: object, args: TrainingArguments) -> None:
    """Every flag of the script and of hf_pack, and those of transformers that are set.

    Where an earlier run has the folder, the trainer writes the file when that run makes room.
    """
    values = without_secrets(args._flags | vars(flags) | {"learning_rate": args.learning_rate})
    values |= {name: args.mixed_precision == name for name in ("bf16", "fp16")}
    if hasattr(args, LEAST_BATCH):  # giving it would end the choice
        del values["per_device_train_batch_size"]
    stock = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(TrainingArguments)
    }
    kept = {
        name: _plain(value, name in _PATHS)
        for name, value in values.items()
        if name in _ALWAYS_SAVED | args._script_defaults or name not in stock or value != stock[name]
    }
    text = f"# Written by hf_pack {__version__}. With --config and {args.world_size} process(es), it repeats the run.\n"
    text += yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)
    setattr(args, CONFIG_TEXT, text)
    program = _as_launched(args._program, args.world_size)
    folder, checkpoint = Path(args.output_dir), str(args.resume_from_checkpoint)
    is_in_folder = Path(checkpoint).is_dir() and Path(checkpoint).resolve().parent == folder.resolve()
    continues = checkpoint.lower() == "true" or is_in_folder
    setattr(args, COMMAND, f"{program} --config {shlex.quote(str(folder / RUN_CONFIG))}")
    if not args.should_save or (holds_a_run(folder) and not continues):
        return
    if (file := folder / RUN_CONFIG).is_file() and continues:
        before, now = yaml.safe_load(file.read_bytes()) or {}, yaml.safe_load(text)
        given = sorted(args._given - {"output_dir"})
        if changed := [name for name in given if name in now and before.get(name) != now[name]]:
            warnings.warn(
                f"This resumes with other settings than {file}, which is kept: {', '.join(changed)}. "
                f"The new ones are in {RESUMED_CONFIG}.",
                stacklevel=2,
            )
        file = file if before == now else folder / RESUMED_CONFIG
        setattr(args, COMMAND, f"{program} --config {shlex.quote(str(file))}")
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")


def _plain(value: object, is_path: bool) -> object:
    if isinstance(value, list):
        return [_plain(item, is_path) for item in value]
    if is_path and isinstance(value, str) and (os.path.exists(value) or "*" in value):
        return os.path.abspath(os.path.expanduser(value))
    return value.value if isinstance(value, Enum) else value


def _read_flags(path: Path, actions: Mapping[str, argparse.Action]) -> dict[str, object]:
    values = _read_config(path)
    if unknown := [key for key in values if key not in actions]:
        named = [f"{path}: {key[:80]!r} is no key of this script.{_hint(key[:80], actions)}" for key in unknown[:5]]
        raise ValueError(" ".join(named) + (f" Nor are {len(unknown) - 5:,} more." if unknown[5:] else ""))
    return {key: _converted(value, actions[key], f"{path}: {key}") for key, value in values.items()}


def _converted(value: object, action: Any, where: str) -> object:
    """As the flag would be, from the text that the file has."""

    def one(text: object) -> object:
        if not isinstance(text, str):
            raise ValueError
        if action.choices and text not in action.choices:
            text = _YES_OR_NO.get(text.lower(), text)
        if action.type is int and not text.lstrip("+-").isdigit() and float(text).is_integer():
            text = str(int(float(text)))
        result = action.type(_YES_OR_NO.get(text.lower(), text) if action.type is string_to_bool else text)
        if action.choices and result not in action.choices:
            raise ValueError
        return result

    try:
        if value is None and not (action.default is None or action.nargs == "+"):
            raise ValueError
        takes_an_object = action.dest in _OBJECTS or action.type not in (int, float, str, string_to_bool)
        if value is None or (isinstance(value, dict) and action.nargs != "+" and takes_an_object):
            return value
        is_a_list_in_words = isinstance(value, str) and action.nargs == "+" and re.search(", |> <", value)
        if is_a_list_in_words and action.dest != "lora_target_modules":
            raise ValueError
        if action.nargs == "+" or (isinstance(value, list) and action.dest in _MAY_BE_LISTS):
            return [one(item) for item in (value if isinstance(value, list) else [value])]
        return one(value)
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        wanted = _KINDS.get(action.type, "true or false")
        if action.choices:
            wanted = f"one of {', '.join(map(str, action.choices))}"
        wanted += ", or a list of such, as in [a, b]" if action.nargs == "+" else ""
        raise ValueError(f"{where} is {str(value)[:80]}, but must be {wanted}.") from None


def _read_config(path: Path) -> dict[str, object]:
    """Each value is None, a text, a list of texts or an object."""
    if path.suffix.lower().lstrip(".") in set(FORMATS) - {"json"}:
        raise ValueError(f"{path} is data, and no config file. Pass it as --dataset {path}.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no config file {path}. A model goes after --model_name_or_path.")
    with path.open("rb") as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config. Data goes to --dataset.")
    try:
        pairs = _json_pairs(content) if path.suffix.lower() == ".json" else _yaml_pairs(content)
    except (ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        cause = _TOO_DEEP if isinstance(error, RecursionError) else error
        raise ValueError(f"{path} cannot be read: {cause}") from None
    if pairs is None:
        raise ValueError(
            f"{path} must hold flags and their values, as in `learning_rate: 0.0001`. Data goes to --dataset."
        )
    pairs = [(key.strip().replace("-", "_"), value) for key, value in pairs]
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"{path} sets {twice[0][:80]!r} twice. Keep one.")
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read `1e-4` as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def _json_pairs(content: bytes) -> list[tuple[str, object]] | None:
    def text(value: object) -> object:
        if isinstance(value, list):
            return list(map(text, value))
        return json.dumps(value) if isinstance(value, bool) else value

    def children(value: Any) -> Collection[Any]:
        return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()

    if not isinstance(values := json.loads(content), dict):
        return None
    _check_size([values], children)
    written = json.loads(content, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=tuple)
    return [(key, values[key] if isinstance(value, tuple) else text(value)) for key, value in written]


def _yaml_pairs(content: bytes) -> list[tuple[str, object]] | None:
    def value_of(node: yaml.Node, in_list: bool = False) -> object:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_object(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, in_list=True) for item in node.value]
        return None if node.tag.endswith(":null") and not in_list else node.value

    def children(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return [part for pair in node.value for part in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    loader = _Loader(content)
    if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
        return None
    _check_size([root], children)
    keys = {str(key.value) for key, _ in root.value}
    given = [pair for pair in root.value if pair[0].value != "<<"]
    loader.flatten_mapping(root)
    merged = {str(key.value): value for key, value in root.value if str(key.value) not in keys}
    return [(key, value_of(node)) for key, node in (*merged.items(), *((str(key.value), node) for key, node in given))]


def _check_size(level: list[Node], children: Callable[[Node], Collection[Node]]) -> None:
    total = 0
    for _ in range(MAX_NESTING):
        if (total := total + sum(len(children(node)) for node in level)) > MAX_VALUES:
            raise ValueError(f"with its aliases written out, it has over {MAX_VALUES:,} values.")
        if not (level := [child for node in level for child in children(node)]):
            return
    raise ValueError(f"{_TOO_DEEP}, or holds itself.")
