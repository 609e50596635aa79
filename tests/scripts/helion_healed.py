"""Helion launches that overflow on an RTX 4090. With `stand-in`, its driver is one, and each launch is printed."""

import json
import sys

import helion
import helion.autotuner
import helion_kernels
import torch

is_real = "stand-in" not in sys.argv
if not is_real:
    import helion.autotuner.benchmark_provider
    import stand_in_gpu

    helion.autotuner.benchmark_provider.do_bench = lambda *_, **__: 1.0


def check(function, *configs, depth=1024, calls=2, scale=1, **settings):
    kernel = helion.kernel(function, configs=[helion.Config(**one) for one in configs], **settings)
    for _ in range(calls):
        a, b = torch.randn(2, depth, depth, device="cuda" if is_real else "cpu", dtype=torch.half) / 8
        before = a.clone()
        product = kernel(a, b)
        assert torch.equal(a, scale * before)
        if is_real:
            torch.testing.assert_close(product, a @ b, atol=0.05, rtol=0.02)


def deep():
    check(helion_kernels.matmul, {"block_sizes": [16, 256, 64], "num_stages": 5}, depth=256)


def wide():
    config = {"block_sizes": [32, 32, 1024], "num_stages": 1, "pid_type": "persistent_blocked" if is_real else "flat"}
    check(helion_kernels.matmul, config, depth=2048, static_shapes=False)


def changes_its_argument():
    check(helion_kernels.doubled_product, {"block_sizes": [16, 256, 64], "num_stages": 5}, depth=256, scale=2)
    assert helion_kernels.CALLS.item() == 2


def own_launcher():
    """As SGLang does it."""
    a, made = torch.ones(256, 256, device="cuda" if is_real else "cpu", dtype=torch.half), []

    def launcher(*given, **options):
        made.append(helion.runtime.default_launcher(*given, **options))

    config = helion.Config(block_sizes=[16, 256, 64], num_stages=5)
    compiled = helion.kernel(helion_kernels.matmul).bind((a, a)).compile_config(config)
    products = [compiled(a, a, _launcher=launcher) for _ in range(2)]
    assert len(made) == 2
    assert not is_real or all(product.eq(256).all() for product in products)


def no_config_fits():
    check(helion_kernels.matmul, *({"block_sizes": [16, 256, 64], "num_stages": n} for n in (5, 6)), depth=512)


def own_list():
    """The program gives the configs to a search of Helion's, and none to the kernel."""
    configs = [helion.Config(block_sizes=[16, 256, 64], num_stages=stages) for stages in (5, 6)]

    def search(bound, arguments, **_):
        return helion.autotuner.FiniteSearch(bound, arguments, configs)

    check(helion_kernels.matmul, depth=768, autotuner_fn=search)


def own_fallback():
    from triton import OutOfResources

    try:
        check(helion_kernels.matmul, {"block_sizes": [16, 256, 64], "num_stages": 6}, depth=256)
    except OutOfResources:
        check(helion_kernels.matmul, {"block_sizes": [16, 16, 16], "num_stages": 2}, depth=256)


if __name__ == "__main__":
    seen = {}
    for name in (word for word in sys.argv[1:] if word != "stand-in"):
        globals()[name]()
        if not is_real:
            seen[name], stand_in_gpu.launches[:] = list(stand_in_gpu.launches), []
    print(json.dumps(seen))
