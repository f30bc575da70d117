"""`hf-pack train | profile | check | fit`. Heavy imports wait for a command, so that `--help` answers at once."""

import argparse
import gc
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict

from hf_pack import __version__
from hf_pack.scripts import load_tokenizer, plain_errors

TASKS = ("causal", "masked", "seq2seq", "sequence", "token")
COLUMNS = ("text", "text_pair", "prompt", "completion", "messages")


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    with plain_errors("hf-pack"):
        if words[:1] == ["train"] or (words and words[0].startswith("--config")):  # its flags need transformers
            from hf_pack import finetuning

            finetuning.main(words[words[0] == "train" :])
        else:
            options = _parser().parse_args(words)
            options.run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hf-pack", description="Exact sequence packing for the Hugging Face Trainer.")
    parser.add_argument("--version", action="version", version=f"hf-pack {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None], description: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=description, description=description)
        sub.add_argument("--json", action="store_true", help="print JSON instead of text")
        sub.add_argument("--task", choices=TASKS, help="default: read from the model or the tokenizer")
        sub.add_argument("--trust_remote_code", action="store_true", help="allow code from the model's repository")
        sub.set_defaults(run=run)
        return sub

    commands.add_parser("train", help="Finetune a language model, from flags or from --config FILE.")
    profile = command("profile", _profile, "What packing would gain on a dataset.")
    profile.add_argument("data", help="a file, a glob, a folder or a hub name")
    profile.add_argument("--tokenizer", help="a hub name or a folder; not needed for tokenised data")
    profile.add_argument("--max_length", type=_positive, help="default: nothing is cut, and the row is profiled")
    profile.add_argument("--batch_size", type=_positive, default=8, help="rows per batch (default: 8)")
    profile.add_argument("--gradient_accumulation_steps", type=_positive, default=1, help="for shared prefixes")
    profile.add_argument("--packing_ratio", help="for shared prefixes (default: 1)")
    profile.add_argument("--plot", metavar="FILE.png", help="draw the histogram and the ratios")
    profile.add_argument("--preview", type=_positive, nargs="?", const=3, help="show examples with targets marked")
    profile.add_argument("--split", default="train")
    profile.add_argument("--name", help="the configuration of a hub dataset")
    profile.add_argument("--format", help="such as csv, where the file's extension does not say")
    profile.add_argument("--encoding", help="of files that are not Unicode, such as cp1252")
    profile.add_argument("--chat_template_kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
    profile.add_argument("--separate_turns", action=argparse.BooleanOptionalAction, help="default: where needed")
    profile.add_argument("--unused_columns", nargs="+", help="columns to leave out, though they hold text")
    for column in COLUMNS:
        profile.add_argument(f"--{column}_column")

    check = command("check", _check, "Whether a model's packs equal its examples run alone.")
    check.add_argument("model", help="a hub name or a folder, of a model or an adapter")
    check.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    check.add_argument("--device", help="default: the GPU, if there is one")

    fit = command("fit", _fit, "What fits on a card, from the model's config alone.")
    fit.add_argument("model", help="a hub name, a folder or a config.json")
    fit.add_argument("--memory_limit", default="24GiB")
    fit.add_argument("--method", default="lora", choices=("full", "lora", "qlora"))
    fit.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    fit.add_argument("--compare", action=argparse.BooleanOptionalAction, default=True, help="show all methods")
    fit.add_argument("--lora_r", type=_positive, default=16)
    fit.add_argument("--lora_dropout", type=float, default=0.0)
    fit.add_argument("--optim", default="adamw_torch", help="as in TrainingArguments, such as paged_adamw_8bit")
    fit.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="to estimate for (default: cuda)")
    fit.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    fit.add_argument("--max_length", type=_positive, help="the longest example (default: 2048)")
    fit.add_argument("--min_length", type=_positive, help="the shortest examples, if there are many of them")
    fit.add_argument("--tokens", type=_positive, help="break memory down at this pass size")
    return parser


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _profile(options: argparse.Namespace) -> None:
    from hf_pack.cli.survey import survey
    from hf_pack.core.options import PackingOptions
    from hf_pack.data.files import load_examples, naming_lines

    tokenizer = load_tokenizer(options.tokenizer, options.trust_remote_code) if options.tokenizer else None
    reading = {name: getattr(options, name) for name in ("split", "name", "format", "encoding")}
    dataset = load_examples(options.data, tokenizer=tokenizer, **reading)
    names = ["max_length", "packing_ratio", "chat_template_kwargs", "separate_turns", "unused_columns"]
    names += [f"{name}_column" for name in COLUMNS]
    packing = PackingOptions(**{name: getattr(options, name) for name in names})
    packing.validate()
    sizes = options.batch_size, options.gradient_accumulation_steps
    with naming_lines(dataset):
        result = survey(dataset, tokenizer, packing, options.task, *sizes, options.preview)
    if options.plot:
        result.plot(options.plot)
    print(json.dumps(result.as_dict(), indent=2) if options.json else result)


def _check(options: argparse.Namespace) -> None:
    import torch

    from hf_pack.model.loading import load_pretrained
    from hf_pack.model.runner import verify_packing

    model = load_pretrained(options.model, options.task, options.trust_remote_code, trainable=True, dtype=options.dtype)
    try:
        model.to(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The model cannot be moved to {options.device or 'the GPU'}: {error}") from error
    report = verify_packing(model)
    if options.json:
        names = ("exact", "packed", "kernel", "error", "tolerance", "reason", "compared", "untested")
        print(json.dumps({"model": type(model).__name__} | {name: getattr(report, name) for name in names}, indent=2))
    else:
        verdict = "packed" if report.packed else "not packed"
        print(f"{type(model).__name__} on {model.device} in {options.dtype}: {verdict}\n{report}")
    if not report.exact:
        sys.exit(1)


def _fit(options: argparse.Namespace) -> None:
    gc.disable()  # looking for garbage among the modules of torch and transformers would take a fifth of the time
    try:
        from hf_pack.training.fit import estimate_fit
    finally:
        gc.freeze()
        gc.enable()
    arguments = {name: value for name, value in vars(options).items() if name not in ("run", "json")}
    fit = estimate_fit(**arguments, progress=True)
    print(json.dumps(asdict(fit), indent=2) if options.json else fit)
