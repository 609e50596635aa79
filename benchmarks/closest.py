"""On a real GPU: the time of a case's `closest` against the fastest fitting setting. closest.py CASE

The others are all combinations of the case's tiles from 32 up, of 4, 8 and 16 warps, and of up to 4 stages.
A case's own device is executed as `--execute` does it, so the times are the local card's.
"""

import itertools
import os
import runpy
import sys
import tempfile

import triton

import shmemdoctor
from shmemdoctor.analysis.limits import fits
from shmemdoctor.devices.detection import detect
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.known_cases.registry import find_case, load_cases
from shmemdoctor.languages import load_all
from shmemdoctor.languages.triton.compat import requests
from shmemdoctor.languages.triton.compat.launcher import loading
from shmemdoctor.languages.triton.compat.launcher.layers import Call, descend
from shmemdoctor.languages.triton.host import TritonHost
from shmemdoctor.probe.real_gpu.card import Card
from shmemdoctor.protocol import Channel, Plan, Program, Task
from shmemdoctor.source.sites import Sites


def calls_of(script):
    """The case's launches, not launched."""
    calls = []

    def record(_, kernel, grid):
        return lambda *arguments, **keywords: calls.append(Call(kernel, arguments, {**keywords, "grid": grid}))

    with Monkeypatches() as patches:
        patches.wrap(triton.runtime.KernelInterface, "__getitem__", record)
        runpy.run_path(str(script))["run"]()
    return calls


def settings_of(launch, tune):
    values = {"num_warps": [4, 8, 16], **({"num_stages": [1, 2, 3, 4]} if launch.autotuned else {})}
    for name in launch.closest.setting:
        listed = [config.setting[name] for config in launch.configs]
        if name in tune and max(listed) < 16:
            values[name] = list(range(1, max(listed) + 1))
        elif name in tune or (name not in values and len(set(listed)) > 1):
            least = 32 if name in tune else min(listed)
            values[name] = [2**power for power in range(14) if least <= 2**power <= max(listed)]
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def time_all(call, settings, card, context):
    finals = [descend(call, getattr(call.layer, "configs", [None])[0], setting) for setting in settings]
    with requests.intercept(TritonHost(context.capture_options(context.plan.folder), None).stand_in):
        kernels = [final.layer.run(*final.arguments, **final.keywords, warmup=True).compilation for final in finals]
    loader, measurer = card.loaders["triton"], Measurer(context.plan, context.channel)
    fitting = [i for i, found in enumerate(measurer.measure(kernels, "allocation")) if fits(found, context.device)]
    measurer.pool.close()
    measurer.pool.map([lambda i=i: bool(loader.build(kernels[i])) for i in fitting], 300)
    measurer.pool.close()
    return {i: loader.milliseconds(lambda i=i: loading.launch(loader.build(kernels[i]), finals[i])) for i in fitting}


def main(name, folder):
    case, host = find_case(name, load_cases()), detect().gpus[0]
    (run,) = shmemdoctor.reproduce(name, devices=case.device.name, execute=False).runs
    task = Task(name, Program("case", str(case.script)), case.device, host=host)
    plan = Plan((task,), folder, folder, len(os.sched_getaffinity(0)), 300)
    context = Context(plan, task, Channel(folder), Sites("/"), load_all())
    with Monkeypatches() as patches:
        (card := Card(context, folder)).install(patches)
        for launch, call in zip(run.launches, calls_of(case.script), strict=True):
            settings = [launch.closest.setting, launch.smallest.setting, *settings_of(launch, case.tune)]
            times = time_all(call, settings, card, context)
            best = min(times, key=times.get)
            print(
                f"{launch.kernel} as {case.device.name} on {host.name}: closest {1000 * times[0]:.1f} us, smallest "
                f"{1000 * times[1]:.1f} us, fastest of {len(times) - 2} {1000 * times[best]:.1f} us {settings[best]}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
