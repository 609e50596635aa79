import os

import pytest

from shmemdoctor.devices.detection import detect


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Empty at the start, and shared by the workers of one test run."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHMEMDOCTOR_CACHE_DIR", str(shared / "cache"))
        patch.setenv("COLUMNS", "80")
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns in every script that leaves it out
        for name in ("FORCE_COLOR", "SHMEMDOCTOR_TRACEBACK", "SHMEMDOCTOR_HEAL", "SHMEMDOCTOR_ALWAYS"):
            patch.delenv(name, raising=False)
        yield


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and (obstacle := detect().obstacle):
        for item in needing:
            item.add_marker(pytest.mark.skip(reason=obstacle))


@pytest.fixture(autouse=True)
def no_real_gpu(request, monkeypatch):
    """So that the other tests give the same answers on every machine."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
