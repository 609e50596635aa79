"""Prints what a ROCm build of torch says of the local GPUs, as JSON."""

import json
from typing import Any

import torch


def main() -> None:
    gpus = [_described(torch.cuda.get_device_properties(index)) for index in range(torch.cuda.device_count())]
    obstacle = None if gpus else "no AMD GPU was found"
    print(json.dumps({"driver": f"ROCm {torch.version.hip}", "gpus": gpus, "obstacle": obstacle}))


def _described(properties: Any) -> dict[str, Any]:
    gpu = {
        "driver_name": properties.name,
        "arch": properties.gcnArchName.partition(":")[0],
        "multiprocessors": properties.multi_processor_count,
        "memory": properties.total_memory,
    }
    newer = {"shared_memory": "shared_memory_per_block", "warp_size": "warp_size"}
    return {**gpu, **{field: getattr(properties, name) for field, name in newer.items() if hasattr(properties, name)}}
