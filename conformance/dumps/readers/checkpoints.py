"""Checkpoints as Hugging Face's libraries write them: shards with an index, beside a trainer's state."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from zeroulp.conformance.dumps.readers.base import Contents, Entry, add_entry, opened, unreadable
from zeroulp.simulator.errors import InputError

_INDEX = re.compile(r".+\.(safetensors|bin|pth?)\.index(\.\w+)?\.json", re.IGNORECASE)
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_TRAINER_STATE = re.compile(
    r"(rng_state|random_states|optimizer|scheduler|scaler|training_args)(_\d+)?\.(pth?|bin|pkl)"
)


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def shards_of(path: Path) -> set[Path]:
    """The files that an index stands for. Any other file, and a damaged index, stands for none."""
    with suppress(InputError):
        return {path.with_name(name) for name in _weight_map(path).values()} if is_index(path) else set()
    return set()


def without_checkpoint_parts(paths: Sequence[Path]) -> list[Path]:
    """A folder's files, less the shards that an index stands for and the trainer's state beside weights."""
    shards = {shard for path in paths for shard in shards_of(path)}
    has_weights = any(is_index(path) or _WEIGHTS.fullmatch(path.name) for path in paths)
    return [
        path
        for path in paths
        if path not in shards and not (has_weights and _TRAINER_STATE.fullmatch(path.name))
    ]


def read_index(path: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    """The tensors of all shards. A missing or damaged shard does no harm until a tensor of it is needed."""
    homes, shards, reasons = _weight_map(path), dict[str, Contents](), dict[str, str]()
    for shard in dict.fromkeys(homes.values()):
        try:
            shards[shard] = read_shard(path.with_name(shard))
        except InputError as error:
            shards[shard], reasons[shard] = Contents({}), str(error)
    entries: dict[str, Entry] = {}
    for name, shard in homes.items():
        reason = reasons.get(shard, "it lacks this tensor, which the index places there; copy both again")
        entries[name] = shards[shard].entries.get(name) or unreadable(f"its shard {shard:.100}: {reason}")
    metadata: dict[str, str] = {}
    for shard, contents in shards.items():
        metadata = {**contents.metadata, **metadata}
        for name, entry in contents.entries.items():
            if homes.get(name) != shard:
                add_entry(entries, name, entry)
    return Contents(entries, metadata)


def _weight_map(path: Path) -> dict[str, str]:
    with opened(path) as file, suppress(ValueError, RecursionError):
        match json.load(file):
            case {"weight_map": dict(homes)} if homes and all(map(_is_file_name, homes.values())):
                return homes
    raise InputError(
        "it has no weight_map from tensors' names to files in its folder; write or copy it again"
    )


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name != ""
