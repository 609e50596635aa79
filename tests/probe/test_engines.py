"""What a serving engine needs of the virtual GPU. The engines here are small likenesses, installed under their names."""

import shutil
import subprocess
import textwrap

import pytest
from support import Batch

from shmemdoctor.cuda.binaries import compile_source

pytestmark = pytest.mark.xdist_group("engines")

INSTALLED = {
    "vllm/entrypoints/llm.py": """
        import torch
        from kernels import copied
        from vllm.v1 import outputs, worker

        class LLM:
            def generate(self, prompts):
                answers = []
                for _ in prompts:
                    scores = copied(torch.ones(64, device="cuda"))
                    token = outputs.collect(scores.argmax())
                    if token == 2:
                        copied(scores)
                    answers.append({"text": str(token)})
                return answers

            def route(self):
                worker.route(copied(torch.ones(1 << 27, device="cuda")))
    """,
    "vllm/v1/engine/core.py": """
        import time, torch
        from kernels import copied, overflow

        class EngineCore:
            def __init__(self):
                copied(torch.ones(1, device="cuda"))
                time.sleep(2)
                overflow()
    """,
    "vllm/v1/outputs.py": "def collect(token): return token.tolist()",
    "vllm/v1/worker.py": """
        import torch, triton, triton.language as tl
        from kernels import copied, overflow

        def route(scores):
            if scores[0] > 0:
                copied(scores)

        @triton.jit
        def doubled(lengths, out):
            tl.store(out, 2 * tl.load(lengths))

        def prepare():
            out = torch.empty(1, dtype=torch.int32, device="cuda")
            doubled[(1,)](torch.full_like(out, 3), out)
            return out

        def export(tensor):
            torch.from_dlpack(tensor)
    """,
    "flashinfer/jit/core.py": """
        class JitSpec:
            name = "topk"
            def write_ninja(self): ...
            def build_and_load(self):
                raise FileNotFoundError("nvcc")
    """,
    "eager/__init__.py": """
        import subprocess, sys

        def start(code):
            subprocess.run([sys.executable, "-c", f"import eager, torch; eager.{code}()"], stderr=subprocess.DEVNULL)

        def build_launcher():
            raise OSError("CUDA_HOME is not set")

        def work():
            raise OSError("no such file")
    """,
}
OPERATORS = """
library = torch.library.Library("ready", "DEF")
library.define("norm(Tensor(a!) out, Tensor x) -> ()")
library.define("careless(Tensor out, Tensor x) -> ()")
library.define("pack(Tensor x) -> Tensor")
library.define("varlen_fwd(Tensor q, Tensor k, Tensor v, Tensor(a!)? out) -> Tensor[]")
library.define("weak_ref_tensor(Tensor x) -> Tensor")
ops, x, out = torch.ops.ready, torch.ones(8, 2, 4, device="cuda"), torch.zeros(8, 2, 4, device="cuda")
"""
UNBUILT = """
from flashinfer.jit.core import JitSpec
module, lengths = JitSpec().build_and_load(), torch.tensor([3], device="cuda")
chosen = torch.empty_like(lengths)
plan = module.plan(lengths)
module.run(plan, lengths, chosen)
"""
LLM = "from vllm.entrypoints.llm import LLM\nengine = LLM()\n"
FITS = {
    "listed": OPERATORS + "for _ in range(2): ops.norm(out, x); ops.careless(out, x)",
    "input_of_operator": OPERATORS + "ops.norm(out, x)\nif x.sum() != 64: overflow()",
    "attention": OPERATORS + "o, lse = ops.varlen_fwd(x, x, x[..., :3], None)\n"
    "assert (o.shape, lse.shape, o.is_cuda) == ((8, 2, 3), (2, 8), True)",
    "alias": OPERATORS + "if ops.weak_ref_tensor(x).sum() != 64: overflow()",
    "unbuilt": UNBUILT + "if lengths.item() != 3: overflow()",
    "printed_answer": LLM + "for answer in engine.generate(['a', 'b']): print(answer['text'])",
    "side_build": "import eager; eager.start('build_launcher')",
    "own_marks": "a, b = torch.zeros(2, device='cuda'), torch.zeros(1 << 27, device='cuda')\n"
    "torch._foreach_copy_([a, b], [torch.ones_like(a), b + 1])\nif a.sum() != 2: overflow()",
    "pools_and_streams": "with torch.cuda.use_mem_pool(torch.cuda.MemPool()), torch.cuda.graph(cuda_graph=torch.cuda.CUDAGraph()):\n"
    "    assert len({torch.cuda.Stream().cuda_stream for _ in range(3)}) == 3",
    "generator": "generator = torch.Generator('cuda')\nseed, offset = (state := generator.get_state()).view(torch.int64)\n"
    "first = torch.rand(4, device='cuda', generator=generator)\ngenerator.set_state(state)\n"
    "assert first.equal(torch.rand(4, device='cuda', generator=generator))",
}
GAPS = {
    "output_decides": ("uncomputed-value", OPERATORS + "ops.norm(out, x)\nif out.sum() > 0: overflow()"),
    "undeclared_output": ("uncomputed-value", OPERATORS + "ops.careless(out, x)\nif out.sum() > 0: overflow()"),
    "unknown_result": ("cuda-extension", OPERATORS + "try: ops.pack(x)\nexcept RuntimeError: pass"),
    "unbuilt_output": ("uncomputed-value", UNBUILT + "if chosen.item(): overflow()"),
    "unbuilt_result": ("cuda-extension", UNBUILT + "try: range(plan)\nexcept RuntimeError: pass"),
    "answer_decides": ("uncomputed-value", LLM + "if 'yes' in engine.generate(['a'])[0]['text']: overflow()"),
    "other_read_in_engine": ("uncomputed-value", LLM + "engine.route()"),
    "side_work": ("script-died", "import eager; eager.start('work')"),
    "in_library": ("cuda-extension", "from vllm.v1 import worker; worker.export(torch.ones(1, device='cuda'))"),
}
TABLE = "from vllm.v1 import worker\nif worker.prepare().item() == 6: overflow()"


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    for name, text in INSTALLED.items():
        path = folder / "site-packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    bodies = {**FITS, **{name: body for name, (_, body) in GAPS.items()}, "table": TABLE}
    bodies = {name: f"{body}\ncopied(torch.ones(1, device='cuda'))\n" for name, body in bodies.items()}
    return Batch(folder, bodies, thoroughness="quick", paths=(str(folder / "site-packages"),))


@pytest.mark.parametrize("name", FITS)
def test_what_cannot_decide_a_launch_leaves_no_gap(batch, name):
    assert (batch[name].verdict, batch[name].gaps) == ("fits", ()), batch.output[name]
    assert not batch.starts_again(name)


@pytest.mark.parametrize("name", GAPS)
def test_what_can_decide_a_launch_is_a_gap(batch, name):
    assert [gap.code for gap in batch[name].gaps] == [GAPS[name][0]], batch.output[name]


def test_ready_made_operators_are_listed_once(batch):
    (warning,) = batch["listed"].warnings
    assert warning.message.endswith("were not measured: ready::careless, ready::norm")
    assert [one.message.rpartition(" ")[2] for one in batch["unbuilt"].warnings] == ["flashinfer::topk"]


def test_a_side_process_that_cannot_build_is_a_warning(batch):
    assert [warning.code for warning in batch["side_build"].warnings] == ["side-build"]


def test_an_engines_table_is_computed_in_the_first_start(batch):
    assert (batch["table"].verdict, batch["table"].gaps) == ("fails", ())
    assert not batch.starts_again("table")


def test_nobody_is_asked_to_edit_an_installed_library(batch):
    assert batch["in_library"].gaps[0].advice.startswith("this is inside vllm: choose a backend or a setting")


def test_a_server_is_not_quiet_until_it_is_up(batch, tmp_path):
    body = "from vllm.v1.engine.core import EngineCore\nEngineCore()\ntime.sleep(600)"
    installed = batch.paths["table"].with_name("site-packages")
    run = Batch(tmp_path, {"server": body}, thoroughness="quick", until_quiet=0.5, paths=(str(installed),))["server"]
    assert (run.verdict, run.gaps, run.stopped_when_quiet) == ("fails", (), 0.5)


LIBRARY = r"""
asm(".section .nv_fatbin, \"a\"\n.balign 8\n.incbin \"kernels.fatbin\"\n.text");
int PyRun_SimpleString(const char *);
__attribute__((constructor)) static void define(void) {
    PyRun_SimpleString("import torch; torch.library.define('built::scale', '(Tensor(a!) x) -> ()')");
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_an_operator_that_was_not_built_for_the_gpu_fails_as_it_would_there(tmp_path):
    nvfatbin = pytest.importorskip("cuda.bindings.nvfatbin")
    handle, cubin = nvfatbin.create([], 0), compile_source("__global__ void scale() {}", "sm_80").cubin
    nvfatbin.add_cubin(handle, cubin, len(cubin), "80", "scale")
    nvfatbin.get(handle, data := bytearray(nvfatbin.size(handle)))
    (tmp_path / "kernels.fatbin").write_bytes(data)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "ops.so"], input=LIBRARY.encode(), cwd=tmp_path, check=True
    )
    body = f"torch.ops.load_library({str(tmp_path / 'ops.so')!r})\ntorch.ops.built.scale(copied(torch.ones(1, device='cuda')))"
    runs = Batch(tmp_path, {"old": body, "new": body}, devices={"old": "t4"}, thoroughness="quick")
    assert runs["new"].verdict == "fits", runs.output["new"]
    assert (
        "no kernel image is available for sm_75: built::scale was built only for sm_80" in runs["old"].gaps[0].message
    )
