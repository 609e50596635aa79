"""A job with nothing but Triton, which knows nothing of shmemdoctor. It stands in for an RTX 4090's driver by itself.

It launches the kernels that its arguments name, and prints the stages and the bytes of each launch as JSON.
"""

import json
import sys
import types

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

LIMIT = 101376
launches = []


def _returning(value):
    return lambda *_: value


def _launcher(_source, metadata):
    return lambda *_: launches.append([metadata.num_stages, metadata.shared])


_driver = types.SimpleNamespace(
    get_current_device=_returning(0),
    get_current_stream=_returning(0),
    get_current_target=_returning(GPUTarget("cuda", 89, 32)),
    get_device_properties=_returning({"max_shared_mem": LIMIT, "multiprocessor_count": 128}),
    load_binary=_returning((1, 1, 0, 0, 1024)),
    unload_module=_returning(None),
    launcher_cls=_launcher,
)
_driver.utils = _driver
triton.runtime.driver.set_active(_driver)


class Tensor:
    dtype = tl.float16
    data_ptr = staticmethod(_returning(256))


@triton.jit
def product(a, b, c, K, BK: tl.constexpr):
    at, inner = tl.arange(0, 32), tl.arange(0, BK)
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a + at[:, None] * K + start + inner[None, :])
        total += tl.dot(left, tl.load(b + (start + inner[:, None]) * 32 + at[None, :]))
    tl.store(c + at[:, None] * 32 + at[None, :], total.to(tl.float16))


def deep():
    product[(1,)](Tensor(), Tensor(), Tensor(), 4096, BK=256, num_stages=5)


def wide():
    product[(1,)](Tensor(), Tensor(), Tensor(), 4096, BK=1024, num_stages=1)


def caught():
    try:
        deep()
    except triton.OutOfResources:
        launches.append("fallback")


def launched(*names):
    launches.clear()
    for name in names:
        globals()[name]()
    return launches


if __name__ == "__main__":
    print(json.dumps(launched(*sys.argv[1:])))
