"""Compiles CuTe DSL's kernels with healing on, for a stand-in of an RTX 4090, and prints what each would launch."""

import json
import os
import tempfile

os.environ["CUTE_DSL_ARCH"] = "sm_89"

import cutlass
from cute_kernels import flip, flip_static, flip_twice
from cutlass import cute
from cutlass.base_dsl.jit_executor import JitCompiledFunction
from cutlass.cute.runtime import make_fake_compact_tensor, make_ptr

import shmemdoctor
from shmemdoctor.healing.room import Room
from shmemdoctor.languages.cute import healing, modules
from shmemdoctor.system import cuobjdump

healing.current_room = lambda: Room.of(89, 101376, 128)
shmemdoctor.heal()
fake, called = make_fake_compact_tensor(cutlass.Float32, (64,)), []


def needs_of(function):
    """Each kernel's dynamic memory by the host code, with its static memory by the binary."""
    lowered = modules.read_module(str(function.ir_module))
    with tempfile.TemporaryDirectory() as folder:
        usages = cuobjdump.usage_of(lowered.binary, folder)
    return sorted(lowered.dynamic[one.name] + one.static_shared(8) for one in usages)


@cute.jit
def flip_at(pointer: cute.Pointer):
    flip(cute.make_tensor(pointer, 64), 64, 110000)


def directly():
    for kind in (JitCompiledFunction, *JitCompiledFunction.__subclasses__()):
        kind.run_compiled_program = lambda function, _: called.append(function)
    for _ in range(2):
        flip_at(make_ptr(cutlass.Float32, 1024, cutlass.AddressSpace.gmem))
    assert called[0] is called[1]
    return called[0]


def caught():
    try:
        return cute.compile(flip, fake, 64, 110001)
    except cutlass.base_dsl.common.DSLCudaRuntimeError:
        return cute.compile(flip, fake, 64)


SCENES = {
    "fits": lambda: cute.compile(flip, fake, 25344),
    "allocates": lambda: cute.compile(flip, fake, 30000),
    "with_ffi": lambda: cute.compile(flip, fake, 30001, options="--enable-tvm-ffi"),
    "with_static": lambda: cute.compile(flip_static, fake, 2048, 110000),
    "second": lambda: cute.compile(flip_twice, fake, 30002),
    "directly": directly,
    "caught": caught,
    "undersized": lambda: cute.compile(flip, fake, 40000, 110000),
    "other_target": lambda: cute.compile(flip, fake, 64, 110002, options="--gpu-arch sm_120a"),
}
seen = {}
for name, scene in SCENES.items():
    try:
        seen[name] = needs_of(scene())
    except Exception as error:
        seen[name] = type(error).__name__
print(json.dumps(seen))
