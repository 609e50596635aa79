"""The kernels that `check --model` predicts for transformers, against those that a real GPU loads.

    python benchmarks/model_kernels.py benchmarks/models/hybrid [DRIVER FLAGS]

The driver runs once under `check`, and once on the GPU with nothing of shmemdoctor in its process. Each kernel that
Triton loads there must have been predicted, with the same types, alignments, constants and bytes, and each launch that
was predicted must have been loaded.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

DRIVER = Path(__file__).parents[1] / "shmemdoctor/engines/drivers/with_transformers.py"


def record_loads(report: str, *arguments: str) -> None:
    from triton.compiler import CompiledKernel

    loads, load = {}, CompiledKernel._init_handles

    def recording(kernel):
        if kernel.hash not in loads:
            source, metadata = kernel.src, kernel.metadata
            values = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items()}
            values |= {"num_stages": metadata.num_stages, "num_warps": metadata.num_warps}
            loads[kernel.hash] = {
                "kernel": source.name,
                "types": f"{type(source).__name__} {source.signature} {source.attrs}",
                "values": {name: str(getattr(value, "value", value)) for name, value in values.items()},
                "shared": metadata.shared,
            }
        load(kernel)

    CompiledKernel._init_handles = recording
    sys.path.insert(0, str(DRIVER.parent))
    sys.argv = [str(DRIVER), *arguments]
    try:
        runpy.run_path(str(DRIVER), run_name="__main__")
    finally:
        Path(report).write_text(json.dumps(list(loads.values())))


def predicts(launch, load: dict) -> bool:
    from shmemdoctor.languages.common import signature_of

    def agrees(values: dict) -> bool:
        return all(load["values"].get(name) == str(value) for name, value in values.items())

    is_alike = (launch.kernel, launch.signature) == (load["kernel"], signature_of(load["types"]))
    configs = (config for config in launch.configs if config.shared == load["shared"] and agrees(config.setting))
    return is_alike and agrees(launch.constants) and any(configs)


def main(model: str, *flags: str) -> int:
    import shmemdoctor
    from shmemdoctor.engines.drivers.shrinking import shrunk

    with tempfile.TemporaryDirectory() as folder:
        config, report = json.loads(Path(model, "config.json").read_text()), Path(folder, "loads.json")
        Path(folder, "config.json").write_text(json.dumps(shrunk(config, 2)))
        environment = {**os.environ, "TRITON_CACHE_DIR": folder}
        with subprocess.Popen([sys.executable, __file__, "--record", report, folder, *flags], env=environment):
            (run,) = shmemdoctor.check(model=model, arguments=flags, engines="transformers", devices="local").runs
            print(f"{model} on {run.device.name}: {run.answer}", *run.gaps, sep="\n  ", flush=True)
        loads = json.loads(report.read_text())
    missed = [load for load in loads if not any(predicts(launch, load) for launch in run.launches)]
    extra = [launch for launch in run.launches if not any(predicts(launch, load) for load in loads)]
    for load in missed:
        print("not predicted:", load)
    for launch in extra:
        print("not loaded:", launch.kernel, launch.constants)
    kernels = len({load["kernel"] for load in loads})
    print(f"the GPU loaded {len(loads)} binaries of {kernels} kernels, and {len(missed)} were not predicted")
    print(f"{len(run.launches)} launches were predicted, and {len(extra)} were not loaded")
    return int(bool(missed or extra or not loads))


if __name__ == "__main__":
    sys.exit(record_loads(*sys.argv[2:]) if sys.argv[1] == "--record" else main(*sys.argv[1:]))
