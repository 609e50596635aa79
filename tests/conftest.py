import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Empty at the start, and shared by the workers of one test run."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHMEMDOCTOR_CACHE_DIR", str(shared / "cache"))
        patch.setenv("COLUMNS", "80")
        for name in ("FORCE_COLOR", "SHMEMDOCTOR_TRACEBACK"):
            patch.delenv(name, raising=False)
        yield
