"""Recognises an error that says a GPU lacks a dtype, and words what to use instead. No setting or heal avoids one."""

import re
from typing import NamedTuple


class MissingDtype(NamedTuple):
    name: str
    needs: str
    """This names the GPUs that have it."""
    advice: str
    """This is a clause in the imperative, with no full stop."""

    @property
    def reason(self) -> str:
        """Returns a clause that can follow "because"."""
        return f"the GPU lacks {self.name}, which needs {self.needs}"


_WIDER = "use torch.float16, or torch.bfloat16 from sm_80 on"
BF16 = MissingDtype(
    "bf16",
    "sm_80 or later (A100, RTX 30 series)",
    "use torch.float16, or torch.float32 where values may pass 65504",
)
_E4M3 = MissingDtype(
    "fp8 e4m3 (torch.float8_e4m3fn)",
    "sm_89 or later (RTX 40 series, L4, H100)",
    f"{_WIDER}. Triton also takes torch.float8_e5m2 there, which is as small and less precise",
)
_FP8 = _E4M3._replace(name="fp8", advice=_WIDER)
_FNUZ = MissingDtype(
    "AMD's fp8 (torch.float8_e4m3fnuz and e5m2fnuz)",
    "an MI300",
    "use torch.float8_e4m3fn from sm_89 on, or torch.float16",
)
_E4M3_ON_AMD = _E4M3._replace(
    needs="a newer Triton on AMD's GPUs", advice="use torch.float8_e4m3fnuz on an MI300, or torch.float16"
)
_REFUSED = r" not supported in this architecture"
# ptxas also asks for sm_90 for some instructions on bf16. That is a compiler's fault, on a GPU that has the dtype.
_WORDINGS = (
    (r"Feature '[^']{0,80}bf16[^']{0,80}' requires \.target sm_80", BF16),
    (r"bfloat16 is only supported on GPUs with compute capability|CUDA Device does not support bfloat16", BF16),
    (rf"type fp8e4nv{_REFUSED}[^)]{{0,120}}fp8e(4b8|5b16)", _E4M3_ON_AMD),
    (rf"type fp8e4nv{_REFUSED}", _E4M3),
    (r"fp8e4nv (data type is not supported )?on CUDA arch < 89", _E4M3),
    (r"f8e4m3nv is only supported on compute capability >= 89", _E4M3),
    (rf"type fp8e(4b8|5b16){_REFUSED}", _FNUZ),
    (r"Feature '[^']{0,80}(e4m3|e5m2|FP8)[^']{0,80}' requires \.target sm_89", _FP8),
    (r"_scaled_mm is only supported on CUDA devices with compute capability", _FP8),
)
_PATTERNS = [(re.compile(pattern, re.IGNORECASE), dtype) for pattern, dtype in _WORDINGS]


def missing_dtype(error: str) -> MissingDtype | None:
    """The error may be one line or a whole message."""
    return next((dtype for pattern, dtype in _PATTERNS if pattern.search(error)), None)
