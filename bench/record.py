"""The results file, and the hardware and versions that go into it."""

import datetime
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

import seqfuse

Json = dict[str, Any]


def new_record(device: torch.device) -> Json:
    hardware: Json = {
        "device": device.type,
        "name": _processor(),
        "cpu": _processor(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
    versions: Json = {
        "python": platform.python_version(),
        "seqfuse": seqfuse.__version__,
        "torch": str(torch.__version__),
        **{name: _version(name) for name in ("triton", "flash-attn")},
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware |= {"name": gpu.name, "arch": f"sm_{gpu.major}{gpu.minor}"}
        hardware["memory"] = gpu.total_memory
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"date": date, "hardware": hardware, "versions": versions}


def headline(record: Json) -> str:
    hardware = record["hardware"]
    threads = f", {hardware['threads']} thread(s)" if hardware["device"] == "cpu" else ""
    versions = ", ".join(f"{name} {value}" for name, value in record["versions"].items() if value)
    return f"{hardware['name']}{threads}; {versions}"


def save(record: Json, path: Path) -> None:
    """A run that is stopped leaves the last whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(record, indent=1) + "\n")
    partial.replace(path)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
