"""Prints what is read from the IR of some kernels, as the examiner reads it. It runs under `check`."""

import json
import tempfile

import torch
import triton
import triton.language as tl
from kernels import matmul, operands

from shmemdoctor.analysis.estimate import UnmodelledError
from shmemdoctor.languages.triton import capture
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments
from shmemdoctor.languages.triton.workload import work_of


@triton.jit
def walk(source, target, lengths, n, HOW: tl.constexpr):
    at, program, total = tl.arange(0, 64), tl.program_id(0), tl.zeros((64,), tl.float32)
    if HOW == "early_return":  # noqa: SIM102
        if program >= 2:
            return
    end = n
    if HOW == "causal":
        end = (program + 1) * 64
    if HOW == "loaded":
        end = tl.load(lengths + program + 1) - tl.load(lengths + program)
    if HOW == "while":
        start = 0
        while start < end:
            total += tl.load(source + start + at)
            start += 128
    elif HOW == "persistent":
        for tile in range(program, 10, tl.num_programs(0)):
            for start in range(0, tile * 64, 64):
                total += tl.load(source + start + at)
    elif HOW == "branch":
        for start in range(0, end, 64):
            if start >= 128:
                total += tl.load(source + start + at)
    else:
        for start in range(0, end, 64):
            total += tl.load(source + start + at)
            if HOW == "stores":
                tl.store(target + start + 64 + at, total)
    tl.store(target + at, total)


def read(kernel, grid, *arguments):
    with capture.muted():
        compilation = kernel.run(*arguments, grid=grid, warmup=True).compilation
    scratch = tempfile.gettempdir()
    code, tempfile.tempdir = compilation.measure("code", scratch).code, scratch
    try:
        work = work_of(code, bound_arguments(Call(kernel, arguments, {})), compilation.request.constants, grid)
    except UnmodelledError as error:
        return str(error)
    parts = [list(zip(row, work.stretches, strict=True)) for row in work.runs]
    return {
        "programs": work.programs,
        "loaded": [sum(count * one.loaded for count, one in part) for part in parts],
        "stored": sum(count * one.stored for count, one in parts[0]),
        "products": [[count, *product[:5]] for count, one in parts[0] for product in one.products],
        "held": work.held,
        "hazard": work.loads_own_stores,
    }


x, y = torch.ones(2, 1024, device="cuda").unbind()
y, lengths = y.clone(), torch.tensor([9, 0, 64, 320, 320, 448], device="cuda", dtype=torch.int32)[1:]
ways = ("plain", "early_return", "causal", "loaded", "while", "persistent", "branch", "stores")
found = {how: read(walk, (4, 1, 1), x, y, lengths, 512, how) for how in ways}
found["in_place"] = read(walk, (4, 1, 1), x, x, None, 512, "stores")
found["matmul"] = read(matmul, (4, 2, 1), *operands(256), 64, 128, 64)
found["short_rows"] = read(matmul, (4, 2, 1), *operands(256), 64, 128, 32)
found["empty"] = read(matmul, (0, 2, 1), *operands(256), 64, 128, 32)
print("FOUND", json.dumps(found))
