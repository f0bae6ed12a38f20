"""The user's own trainer as a config names it: the code that it runs, and what of its command must not be shown."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from keepline import local_modules, user_code
from keepline.files import digest
from keepline.local_modules import Module, find, imported_by
from keepline.snapshots import Snapshot
from keepline.sweep.config.settings import Config

SCRIPT_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")
MASK = "***"
# Chosen: anything shorter is masked only where it stands alone, or little of a log would be left.
MASKED_ANYWHERE_CHARS = 4
_SEPARATORS = re.compile(r"""[\s=:@,;&?"'\\{}\[\]()]+""")


def program_name(command: Sequence[str]) -> str:
    """The one part that is safe to show, also where a whole shell line was given as the first word."""
    first = next(iter(command[0].split()), "")
    return os.path.basename(first) if re.fullmatch(r"[\w./~+-]+", first) else "its program"


def masker(command: Sequence[str]) -> Callable[[str], str]:
    """Hides each argument in a text, and the parts of one, such as the value of `--key=value`."""
    words = {part for word in command[1:] for part in re.split(r"\{\w+\}", word)}
    words |= {word.partition("=")[2] for word in words} | {word[2:] for word in words if re.match(r"-\w", word)}
    words |= {part for word in words for part in _SEPARATORS.split(word) if len(part) >= MASKED_ANYWHERE_CHARS}
    patterns = [
        re.escape(word) if len(word) >= MASKED_ANYWHERE_CHARS else rf"(?<![\w.]){re.escape(word)}(?!\.?\w)"
        for word in sorted(words, key=len, reverse=True)
        if len(word) >= MASKED_ANYWHERE_CHARS or re.search(r"\w", word)
    ]
    return partial(re.compile("|".join(patterns)).sub, MASK) if patterns else str


def python_modules(command: Sequence[str], folder: Path) -> list[Module]:
    """The scripts and `-m` modules that a command or its shell scripts name, and the local modules that they import."""
    shells = [folder / word for word in command if word.endswith(".sh") and os.path.isfile(folder / word)]
    text = " ".join([*command, *(file.read_text(errors="replace") for file in shells)])
    paths = [os.environ.get("PYTHONPATH", ""), *re.findall(r"PYTHONPATH=[\"']?([^\s\"']+)", text)]
    roots = [folder / entry for path in paths for entry in ("", *path.split(os.pathsep))]
    names = dict.fromkeys(word for word in (*command, *re.split(r"""[\s;&|"'=]+""", text)) if word.endswith(".py"))
    scripts = [("", (folder / name).absolute()) for name in names if os.path.isfile(folder / name)]
    run = re.findall(r"(?<!\S)(?:-m\s*|--module[\s=]+)([\w.]+)", text)
    starts = [*scripts, *(module for name in run for module in find(f"{name}.__main__", roots))]
    return [*starts, *imported_by(starts, [*(file.resolve().parent for _, file in scripts), *roots])]


@dataclass(frozen=True)
class CustomTrainer:
    function: str | Snapshot | None
    command: tuple[str, ...] | None = field(repr=False)
    version: str
    folder: str


def command_version(command: Sequence[str], folder: str) -> str:
    """It covers a command's words, the scripts and configs that they name, and its local Python modules."""
    files = [Path(folder, word) for word in command if word.endswith(SCRIPT_SUFFIXES)]
    scripts = [file.read_bytes().hex() for file in files if os.path.isfile(file)]
    modules = [module for module in python_modules(command, Path(folder)) if module[1] not in files]
    local_modules.drop_stale_bytecode(modules)
    return digest(command, scripts, *local_modules.contents(modules))


def own_trainer(config: Config) -> CustomTrainer | None:
    trainer = config.trainer
    if trainer.function:
        return CustomTrainer(trainer.function, None, user_code.version(trainer.function), config.base)
    if not trainer.command:
        return CustomTrainer(None, None, "elsewhere", config.base) if trainer.is_elsewhere else None
    return CustomTrainer(None, trainer.command, command_version(trainer.command, config.base), config.base)
