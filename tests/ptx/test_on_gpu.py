"""A swapped kernel gives the same bits as the same PTX in real shared memory. PTX for older cards runs on this one."""

import ctypes
import random
import re

import pytest
import torch
from ptx import programs
from ptx.assembler import assemble
from ptx.kernels import ELEMENTS, PART, Case, random_case

from shmemdoctor.ptx import UnswappableError, swap, window, with_late_loads

pytestmark = pytest.mark.gpu
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
DTYPES |= {"i8": torch.int8, "fp8e4nv": torch.float8_e4m3fn}
MAX_DYNAMIC_SHARED = 8  # an attribute of a function
BLOCKS = 600


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def local_arch(at_least):
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < at_least:
        pytest.skip(f"this GPU is older than sm_{at_least}")
    return 10 * major + minor


class Subject:
    """Some PTX with seeded inputs, launched through the driver."""

    def __init__(self, ptx, shared, threads, dtype="fp32", output="fp32", scratch=0):
        self.ptx, self.shared, self.threads, self.output, self.scratch = ptx, shared, threads, DTYPES[output], scratch
        self.arch = local_arch(int(re.search(r"\.target sm_(\d+)", ptx)[1]))
        if shared > torch.cuda.get_device_properties().shared_memory_per_block_optin:
            pytest.skip("this GPU cannot run the reference")
        values = torch.randn(2, ELEMENTS, generator=torch.Generator().manual_seed(0))
        self.inputs = (values * (30 if dtype == "i8" else 0.5)).to(DTYPES[dtype]).cuda()
        self.reference = self.load(ptx, shared)

    @classmethod
    def compiled(cls, case, arch):
        local_arch(arch)
        kernel = case.compile(arch)
        scratch = getattr(kernel.metadata, "global_scratch_size", 0)
        ptx = kernel.asm["ptx"]
        return cls(ptx, kernel.metadata.shared, 32 * kernel.metadata.num_warps, case.dtype, case.output, scratch)

    def swapped(self, limit, edit=str, **card):
        properties = torch.cuda.get_device_properties()
        real = {"multiprocessors": properties.multi_processor_count}
        real["capacity"] = properties.shared_memory_per_multiprocessor
        result = swap(self.ptx, self.shared, limit, **real | card)
        assert result.shared <= limit < self.shared
        return self.load(edit(result.ptx), result.shared)

    def load(self, ptx, shared):
        """A function that starts the kernel on the current stream, and returns the bytes that it will write."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        driver("cuModuleLoadData", ctypes.byref(module), assemble(ptx, self.arch))
        driver("cuModuleGetFunction", ctypes.byref(function), module, re.search(r"\.entry (\w+)", ptx)[1].encode())
        driver("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED, shared)

        def launch(blocks=BLOCKS):
            out = torch.zeros(blocks * PART * self.output.itemsize, dtype=torch.uint8, device="cuda")
            scratch = torch.zeros(blocks * self.scratch + 1, dtype=torch.uint8, device="cuda")
            numbers = [*(tensor.data_ptr() for tensor in (*self.inputs, out)), 208, scratch.data_ptr(), 0]
            values = [ctypes.c_uint64(number) for number in numbers]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            driver("cuLaunchKernel", function, blocks, 1, 1, self.threads, 1, 1, shared, stream, pointers, None)
            return out

        return launch

    def check(self, launch, blocks=BLOCKS):
        expected = self.reference(blocks)
        assert expected.any()
        for _ in range(3):
            assert torch.equal(launch(blocks), expected)


@pytest.mark.parametrize("arch", [75, 86, 89, 90])
@pytest.mark.parametrize("seed", range(32))
def test_generated_kernels_give_the_same_bits_at_random_limits(seed, arch):
    subject = Subject.compiled(random_case(seed, arch), arch)
    if subject.shared <= 1024:
        pytest.skip("it has next to no shared memory")
    for limit in random.Random(seed).sample(range(1024, subject.shared), 3):
        try:
            launch = subject.swapped(limit)
        except UnswappableError as error:
            assert "wgmma must stay" in str(error)
        else:
            subject.check(launch)
            with programs.only_a_window():
                subject.check(subject.swapped(limit))
    subject.check(subject.load(with_late_loads(subject.ptx, subject.shared), subject.shared))


@pytest.mark.parametrize("seed", range(40))
def test_generated_exchanges_give_the_same_bits(seed):
    subject = Subject(programs.RandomExchange(seed).ptx, programs.RandomExchange.SHARED, programs.THREADS)
    subject.check(subject.swapped(random.Random(seed).randrange(16, subject.shared)))


@pytest.mark.parametrize(
    ("case", "uses"),
    [
        (Case("product_and_transpose", tile=(64, 32, 32)), "wgmma"),
        (Case("product_and_transpose", tile=(64, 128, 32)), "wgmma"),
        (Case("product_and_transpose", "bf16", tile=(64, 32, 64), flag=True), "wgmma"),
        (Case("product_and_transpose", "fp32", tile=(128, 16, 16), flag=True, warps=8), "wgmma"),
        (Case("descriptors_and_transpose"), "cp.async.bulk.tensor"),
        (Case("descriptors_and_transpose", "bf16", tile=(64, 64, 64), stages=2), "cp.async.bulk.tensor"),
    ],
    ids=str,
)
def test_other_buffers_move_beside_those_that_must_be_real(case, uses):
    if local_arch(90) != 90:
        pytest.skip("only Hopper has wgmma")
    subject = Subject.compiled(case, 90)
    assert uses in subject.ptx
    for excess in (1, 5000, 14000):
        subject.check(subject.swapped(subject.shared - excess))


@pytest.mark.parametrize("limit", [1040, 3000, 7168])
@pytest.mark.parametrize("forms", ["PLAIN", "COPIES", "MATRICES", "staged MATRICES", "BLACKWELL_MATRICES"])
def test_every_form_of_access_gives_the_same_bits(monkeypatch, forms, limit):
    if forms.startswith("staged"):  # the way of Blackwell's shapes, tried on shapes that older cards have too
        monkeypatch.setattr(window, "_SHUFFLED", re.compile("none"))
    options = {"target": "sm_100a", "version": "8.7"} if "BLACKWELL" in forms else {}
    ptx = programs.exercise(getattr(programs, forms.split()[-1]), **options)
    subject = Subject(ptx, programs.FORMS_SHARED, programs.THREADS)
    subject.check(subject.swapped(limit))


@pytest.fixture(
    params=[Case("attention", "fp32", (32, 32, 32)), Case("attention", stages=1), Case("transpose", "fp32", flag=True)],
    ids=str,
)
def subject(request):
    return Subject.compiled(request.param, min(local_arch(70), 86))


def test_a_large_grid_passes_slots_from_block_to_block(subject):
    subject.check(subject.swapped(2048), blocks=12000)


def test_blocks_wait_if_there_are_too_few_slots(subject):
    subject.check(subject.swapped(2048, multiprocessors=3, capacity=1))


def test_streams_share_the_slots(subject):
    launch = subject.swapped(2048, multiprocessors=20)
    expected = subject.reference()
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            results.append(launch())
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


def test_a_graph_can_hold_the_first_launch(subject):
    launch = subject.swapped(2048)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = launch()
    for _ in range(3):
        graph.replay()
        assert torch.equal(result, subject.reference())


def test_the_comparison_fails_with_all_blocks_on_one_slot(subject):
    launch = subject.swapped(2048, edit=lambda ptx: re.sub(r"mad\.wide\.u32 %swap_slot, .*;", "", ptx))
    assert not torch.equal(launch(), subject.reference())
