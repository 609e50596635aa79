"""Writes the tests by which patched code knows the GPUs and the launches that need another setting."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from shmemdoctor.model import Device, Launch
from shmemdoctor.patching.sites import Site

SHARED_MEMORY, ARCHITECTURE = "_gpu_shared_memory", "_gpu_architecture"
_TORCH_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "i8": "int8",
    "u8": "uint8",
}
_TORCH_NAMES |= {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
HELPERS = {
    SHARED_MEMORY: f'''\
_SHARED_MEMORY_OF = {{}}


def {SHARED_MEMORY}():
    """Returns the bytes of shared memory that one block may use on the current GPU."""
    from triton.runtime import driver

    try:
        device = driver.active.get_current_device()
    except RuntimeError:  # there is no GPU, as under TRITON_INTERPRET
        return float("inf")
    if device not in _SHARED_MEMORY_OF:
        _SHARED_MEMORY_OF[device] = driver.active.utils.get_device_properties(device)["max_shared_mem"]
    return _SHARED_MEMORY_OF[device]''',
    ARCHITECTURE: f"""\
def {ARCHITECTURE}():
    from triton.runtime import driver

    return driver.active.get_current_target().arch""",
}


def device_tests(choices: Mapping[Device, str | None]) -> Iterator[tuple[str, list[Device]]]:
    """Yields a test for each group with one choice. None keeps the author's setting. No GPU passes two tests."""
    limits = sorted({device.shared_memory for device in choices})
    at = {limit: [device for device in choices if device.shared_memory == limit] for limit in limits}
    below = dict(zip(limits, [0, *limits], strict=False))

    def shared_choice(limit: int) -> object:
        found = {choices[device] for device in at[limit]}
        return found.pop() if len(found) == 1 else limit

    for choice, group in itertools.groupby(limits, shared_choice):
        own = list(group)
        test = f"{below[own[0]]} < " * bool(below[own[0]]) + f"{SHARED_MEMORY}() <= {own[-1]}"
        devices = [device for limit in own for device in at[limit]]
        if isinstance(choice, str):
            yield test, devices
        for one in dict.fromkeys(filter(None, map(choices.get, devices))) if isinstance(choice, int) else ():
            alike = [device for device in devices if choices[device] == one]
            archs = tuple(dict.fromkeys(d.arch if d.is_amd else int(d.arch.removeprefix("sm_")) for d in alike))
            among = (f"== {archs[0]!r}" if len(archs) == 1 else f"in {archs}").replace("'", '"')
            yield f"{SHARED_MEMORY}() == {choice} and {ARCHITECTURE}() {among}", alike


def launch_tests(site: Site, launch: Launch, failing: Sequence[Launch], *, by_dtype: bool) -> list[str]:
    """Returns what tells this launch from others that its line could make, for which nothing was measured."""
    values = {**launch.constants, **launch.configs[0].setting}
    fixes = [one.fix for one in failing if one.fix]
    names = [name for fix in fixes if fix.recipe for name in (*fix.recipe.when, *fix.recipe.was) if name in values]
    names += [name for name in launch.configs[0].setting if name in site.given]
    tests = []
    for name in dict.fromkeys(names):
        if operand := site.expression(name, value := values[name]):
            tests.append(f"{'not ' * (not value)}{operand}" if type(value) is bool else f"{operand} == {value!r}")
    # Which code a kernel runs often depends on an argument that is None, and a tile is proved for that code alone.
    absent = (name for fix in fixes if fix.basis != "schedule" and fix.wiring for name in fix.wiring.absent)
    own = launch.fix.wiring.absent if launch.fix and launch.fix.wiring else None
    for name in dict.fromkeys(absent):
        if operand := site.expression(name, None):
            tests.append(f"{operand} is {'' if own is None or name in own else 'not '}None")
    if by_dtype and site.given and (dtype := _TORCH_NAMES.get(launch.dtypes[0] if launch.dtypes else "")):
        tests.append(f'str({site.again(next(iter(site.given.values())))}.dtype) == "torch.{dtype}"')
    return list(dict.fromkeys(tests))
