"""The tuning file: for each kind of GPU, the tiles and backends that were fastest on it.

The package ships one, and the user's own lies over it.
"""

import functools
import json
import os
import tempfile
import typing
import warnings
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock

from seqfuse.kernels.runtime.tiles import Problem, Tile, default_tile, length_bucket, power_of_two
from seqfuse.layout import cache

FORMAT, VERSION = "seqfuse-tuning", 1
# "sdpa" is PyTorch's attention between our norm and RoPE kernels.
BACKENDS = ("fused", "triton", "sdpa", "flash", "torch")
LARGEST_TILE = Tile(rows=256, warps=16, step=256, stages=16, columns=256)
LOCK_SECONDS = 60
SHIPPED = Path(__file__).with_name("tuned.json")  # written by `python -m bench publish`

T = TypeVar("T")


@dataclass(frozen=True)
class Layer:
    """All that the choice of a backend may depend on. The number of tokens is not part of it."""

    projections: bool  # whether they are part of the call, and nothing is exchanged in between
    dtype: str
    head_dim: int
    length: int  # the longest group of keys, as a power of two
    indirect: bool
    transforms: bool  # norm or RoPE
    masks: bool  # a bias, dropout, key lengths, or the log-sum-exp as a result
    training: bool


@dataclass
class Tuned:
    tiles: dict[Problem, Tile] = field(default_factory=dict)
    backends: dict[Layer, str] = field(default_factory=dict)

    def __or__(self, other: "Tuned") -> "Tuned":
        """The entries of both. Where they clash, those of `other`."""
        return Tuned(self.tiles | other.tiles, self.backends | other.backends)


def location() -> Path | None:
    """`SEQFUSE_TUNING_FILE`, or a file in the user's cache. An empty variable means none.

    So does one that starts with the home of an unknown user, after a warning.
    """
    chosen = os.environ.get("SEQFUSE_TUNING_FILE")
    if chosen is not None:
        return _expanded(chosen) if chosen else None
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "seqfuse", "tuning.json")


@functools.cache  # so that it warns once
def _home_is_unknown(path: str) -> None:
    _warn(f"{path} cannot be found: there is no such home directory")


def _expanded(path: str) -> Path | None:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        _home_is_unknown(path)
        return None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@functools.cache
def tuned(device: torch.device) -> Tuned:
    """The user's entries for `device`, over the shipped ones.

    The files are read once in a process, and again after `save`.
    """
    path, name = location(), device_name(device)
    devices = {} if path is None else _read_or_warn(path)
    if devices and name not in devices and device.type == "cuda":
        _warn(f"{path} was tuned on {', '.join(devices)}, not on {name}")
    return shipped(device) | devices.get(name, Tuned())


def shipped(device: torch.device) -> Tuned:
    """The package's entries for `device`: its own model's, over those of its architecture."""
    tables, found = _read_or_warn(SHIPPED), Tuned()
    if tables and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        for table in tables.values():
            if any(problem.arch == 10 * major + minor for problem in table.tiles):
                found |= table
    return found | tables.get(device_name(device), Tuned())


def reload() -> None:
    tuned.cache_clear()
    _read_or_warn.cache_clear()
    cache.TABLES.forget_prepared_calls()  # each has chosen its backend


def save(path: Path, device: torch.device, winners: Tuned) -> None:
    """Add `winners` to the file. Several processes may do so at once; readers see old or new.

    A file that cannot be read is kept beside the new one, under a name that ends in `.unread`.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=LOCK_SECONDS):
        try:
            devices = read(path)
        except ValueError:
            devices = {}
            with tempfile.NamedTemporaryFile(
                dir=path.parent, prefix=f"{path.name}.", suffix=".unread", delete=False
            ) as kept:
                kept.write(path.read_bytes())
        write(path, merged(devices, {device_name(device): winners}))
    reload()


def merged(old: dict[str, Tuned], new: dict[str, Tuned]) -> dict[str, Tuned]:
    """The tables of two files, by device name. Where entries clash, those of `new`."""
    return old | {name: old.get(name, Tuned()) | table for name, table in new.items()}


def write(path: Path, devices: dict[str, Tuned]) -> None:
    """Replace the file in one step. Only one process may do so at a time."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(json.dumps(_document(devices), indent=1) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read(path: Path) -> dict[str, Tuned]:
    """The file's tables by device name; none if it is absent. A bad one raises `ValueError`."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it is not a seqfuse tuning file")
    if document.get("version") != VERSION:
        raise ValueError(
            f"it has version {document.get('version')!r}, and this seqfuse reads {VERSION}"
        )
    try:
        return {name: _tables(tables) for name, tables in document["devices"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"an entry is malformed: {error!r}") from error


@functools.cache
def _read_or_warn(path: Path) -> dict[str, Tuned]:
    try:
        devices = read(path)
    except (OSError, ValueError) as error:
        _warn(f"{path} cannot be used ({error})")
        return {}
    keys: list[Problem | Layer] = [problem for own in devices.values() for problem in own.tiles]
    keys += [layer for own in devices.values() for layer in own.backends]
    if reasons := [reason for key in keys if (reason := _why_unmatched(key))]:
        warnings.warn(
            f"The tuning file {path} has entries that no call can match ({reasons[0]}). seqfuse "
            f"skips those {len(reasons)}, and uses the others.",
            stacklevel=2,
        )
    return devices


def _why_unmatched(key: Problem | Layer) -> str | None:
    """Why no call can match `key`, or None.

    Such an entry does no harm, but its author expects an effect.
    """
    possible: dict[str, Container[object]] = {
        "dtype": ("float16", "bfloat16", "float32", "float64"),
        "length": {length_bucket(1 << bits) for bits in range(32)},
        "head_dim": range(1 if isinstance(key, Layer) else 0, 2**31),
        "arch": range(50, 1000),
        "bias_itemsize": (0, 1, 2, 4, 8),
    }
    for name, value in asdict(key).items():
        if name in possible and value not in possible[name]:
            return f"{name} is never {value!r}"
    return None


def _warn(reason: str) -> None:
    message = f"The tuning file {reason}. seqfuse uses its defaults; `seqfuse tune` tunes anew."
    warnings.warn(message, stacklevel=2)


def _document(devices: dict[str, Tuned]) -> dict[str, Any]:
    tables = {
        name: {
            "tiles": [{"for": asdict(p), "use": asdict(t)} for p, t in own.tiles.items()],
            "backends": [{"for": asdict(layer), "use": b} for layer, b in own.backends.items()],
        }
        for name, own in devices.items()
    }
    return {"format": FORMAT, "version": VERSION, "devices": tables}


def _tables(tables: dict[str, Any]) -> Tuned:
    tiles = {_record(Problem, e["for"]): _record(Tile, e["use"]) for e in tables["tiles"]}
    backends = {_record(Layer, entry["for"]): entry["use"] for entry in tables["backends"]}
    for problem, tile in tiles.items():
        if not _usable(tile, problem):
            raise ValueError(f"{problem.kernel} cannot run on {tile}")
    for backend in backends.values():
        if backend not in BACKENDS:
            raise ValueError(f"{backend!r} is not a backend")
    return Tuned(tiles, backends)


def _record(kind: type[T], fields: dict[str, Any]) -> T:
    types = typing.get_type_hints(kind)
    for name, value in fields.items():
        if type(value) is not types[name]:
            raise ValueError(f"{name} must be of type {types[name].__name__}, got {value!r}")
    return kind(**fields)


def _usable(tile: Tile, problem: Problem) -> bool:
    """Whether a tile has the sizes that its kernel has, each a power of two that a dot takes."""
    if not (0 <= problem.head_dim <= 256 and problem.itemsize in (2, 4)):
        return False
    default = default_tile(problem)
    for name, size in asdict(tile).items():
        least = 1 if name in ("warps", "stages") else 16
        if getattr(default, name) == 0:
            fits = size == 0
        else:
            fits = least <= size <= getattr(LARGEST_TILE, name)
            fits = fits and (name == "stages" or size == power_of_two(size))
        if not fits:
            return False
    return True
