"""Before 3.5, Triton wants ROCm's `ld.lld` to name its AMD backend and to link. No figure depends on the linking."""

import contextlib
from typing import Any


def do_without() -> None:
    with contextlib.suppress(ImportError, KeyError):
        from triton._C.libtriton import amd
        from triton.backends import backends

        backend: Any = backends["amd"].compiler
        if not hasattr(backend, "path_to_rocm_lld"):
            return
        try:
            backend.path_to_rocm_lld()
        except Exception:  # Triton raises the base class
            backend.hash = lambda self: str(self.target)
            backend.make_hsaco = staticmethod(
                lambda assembly, _, options: amd.assemble_amdgcn(assembly, options.arch, "")
            )
