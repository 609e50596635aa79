"""Keeps LLVM from relying on a block's second and third ids being below 65,535, which in a folded grid they are not.

LLVM knows that limit. It works out `tl.program_id(1) % 7` in 16 bits, and takes `tl.program_id(1) >> 16` for 0, so
folding the finished PTX would give wrong results. It assumes nothing of a register that inline assembly reads.
"""

import re
from collections.abc import Callable
from typing import Any

from shmemdoctor.healing import early_stop
from shmemdoctor.ptx.folding import UnfoldableError

_REGISTER = r"nvvm\.read\.ptx\.sreg\.(n?(?:ctaid|clusterid)\.[yz])\b"
_READ = re.compile(rf'= (?:llvm\.call_intrinsic "llvm\.)?{_REGISTER}.*?(?= loc\(|$)', re.MULTILINE)
_HIDDEN = r'= llvm.inline_asm "mov.u32 $0, %\1;", "=r" : () -> i32'
_STILL_SEEN = "its block ids could not be hidden from LLVM, which takes them to be below 65,535"


def lowered_with_hidden_ids(lower: Callable[[], str]) -> str:
    """Returns the LLVM IR that `lower` makes, with the reads replaced before LLVM first sees them."""
    first_seen: list[str] = []

    def hide(name: str, call: Callable[..., Any], subject: Any, *arguments: Any, **options: Any) -> Any:
        if name.startswith("add_di_"):  # Triton 3.3 crashes as it prints a module that has line numbers
            return None
        if name != early_stop.TO_LLVM:
            return call(subject, *arguments, **options)
        hidden = early_stop.parsed(_READ.sub(_HIDDEN, str(subject)), "mlir", subject.context)
        translated = call(hidden, *arguments, **options)
        first_seen.append(str(translated))
        return translated

    with early_stop.diverting(hide):
        optimized = lower()
    if not first_seen or re.search(_REGISTER, first_seen[0] + optimized):  # a linked library may read them too
        raise UnfoldableError(_STILL_SEEN)
    return optimized
