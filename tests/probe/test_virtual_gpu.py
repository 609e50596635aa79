"""Each script asserts what a real GPU gives. The test marked `gpu` runs the same scripts on one."""

import pytest
from scripts.idioms import IDIOMS
from support import Batch

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("virtual_gpu")]
ONLY_VIRTUAL = {
    "second_device": """
        x = torch.ones(2, device="cuda:1")
        assert str((x + 1).device) == "cuda:1" and x.to(0).get_device() == 0
        with torch.cuda.device(1):
            assert torch.ones(2).cuda().device.index == torch.cuda.current_device() == 1
    """,
    "identity": """
        import pynvml
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        assert pynvml.nvmlDeviceGetName(handle) == torch.cuda.get_device_name() == "NVIDIA GeForce RTX 4090"
        assert pynvml.nvmlDeviceGetCudaComputeCapability(handle) == torch.cuda.get_device_capability() == (8, 9)
        driver = triton.runtime.driver.active
        assert driver.utils.get_device_properties(0)["max_shared_mem"] == 101376
        assert driver.get_current_target().arch == 89 and torch.version.cuda and not torch.version.hip
    """,
    "rocm": """
        assert torch.version.hip and not torch.version.cuda
        assert torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx942")
        target = triton.runtime.driver.active.get_current_target()
        assert (target.backend, target.warp_size) == ("hip", 64)
    """,
    "model_sized": """
        import resource
        big = [make(32768, 32768, device="cuda") for make in (torch.empty, torch.zeros, torch.randn, torch.randn)]
        many = [torch.randn(1024, 1024, device="cuda") for _ in range(1024)]
        weight = big[3].requires_grad_()
        product = torch.relu(big[2] @ weight).half()
        product.float().sum().backward()
        assert product.shape == weight.grad.shape == (32768, 32768) and product.is_cuda and big[1][5, 5].item() == 0
        assert (torch.arange(4, device="cuda") * 2).tolist() == [0, 2, 4, 6]
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
    """,
    "built_on_the_host": """
        import resource
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(40)))
        torch.nn.init.trunc_normal_(model[0].weight, std=0.02)
        optimizer = torch.optim.AdamW(model.half().cuda().parameters())
        model(torch.randn(4096, 8192).to("cuda", torch.half)).sum().backward()
        optimizer.step()
        assert not model.cpu()[0].weight.is_cuda and torch.arange(1 << 24)[-1] == (1 << 24) - 1
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
    """,
    "training_loop": """
        import psutil
        tuned = triton.autotune([tile(16, 16, 16, 1), tile(32, 16, 16, 1)], key=["M"])(matmul)
        def loop(steps):
            for _ in range(steps):
                tuned[tiles](*operands(32))
            return psutil.Process().memory_info().rss
        assert -loop(500) + loop(10_000) < 4 << 20
    """,
}
LAUNCH = '\n        copied(torch.ones(64, device="cuda"))'


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    scripts = {name: body.rstrip() + LAUNCH for name, body in {**IDIOMS, **ONLY_VIRTUAL}.items()}
    return Batch(tmp_path_factory.mktemp("virtual_gpu"), scripts, devices={"rocm": "mi300x"})


@pytest.mark.parametrize("name", [*IDIOMS, *ONLY_VIRTUAL])
def test_the_script_sees_a_real_gpu(batch, name):
    assert (batch[name].verdict, batch[name].gaps) == ("fits", ()), batch.output[name]


def test_a_training_loop_compiles_nothing_more(batch):
    assert len(batch["training_loop"].launches) == 2
    assert batch["training_loop"].compilations <= 6
