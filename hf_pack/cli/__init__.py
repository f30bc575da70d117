"""`hf-pack`. Heavy imports wait for a command, so that `--help` and a mistaken flag are answered at once.

Except in `train`, standard output has the result alone. What is said along the way goes to standard error.
"""

import gc
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType

from hf_pack import __version__, help
from hf_pack.cli.parser import parse
from hf_pack.core.progress import is_first_process, progress, say
from hf_pack.scripts import plain_errors


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    with plain_errors("hf-pack"):
        if words[:1] == ["train"] or (words and words[0].startswith("--config")):
            _train(words[words[0] == "train" :])
            return
        flags = parse(words)
        if flags.command == "chat":
            _load("cli.chat", flags.command).chat(flags, sys.stdout)
            return
        with redirect_stdout(sys.stderr):
            result, status = _result_of(flags)
        if is_first_process():
            print(result)
        if status:
            sys.exit(status)


def _train(words: list[str]) -> None:
    asked = [words[at + 1 : at + 2] for at, word in enumerate(words) if word in ("-h", "--help")]
    if asked and asked[0] != ["all"]:
        print(help.TRAIN, end="")
    else:
        _load("finetuning", "train").main(words)


def _load(module: str, command: str) -> ModuleType:
    say(f"hf-pack {__version__} {command}: starting.")
    collects = gc.isenabled()
    gc.disable()  # looking for garbage among the modules of torch and transformers would take a fifth of the time
    try:
        with progress("Loading PyTorch and transformers"):
            return import_module(f"hf_pack.{module}")
    finally:
        if collects:
            gc.freeze()
            gc.enable()


def _result_of(flags: Namespace) -> tuple[str, int]:
    """What to print, and the exit status."""
    if flags.command in ("check", "fit"):
        return getattr(_load("cli.models", flags.command), flags.command)(flags)
    if flags.command == "profile":
        return _load("cli.survey", flags.command).profile(flags), 0
    return getattr(_load("cli.using", flags.command), flags.command)(flags), 0
