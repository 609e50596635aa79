"""Rewrites a kernel for a grid that is too long on its second or third axis, which may have only 65,535 blocks.

A launch of (3, 70000, 2) becomes one of (70000, 3, 2): the long axis changes places with the first. Each function of
the kernel then begins by working out what the block would have seen:

    counts = the launched counts, with those two exchanged again      (3, 70000, 2)
    linear = x + 70000 * (y + 3 * z)                                  block (4, 0, 0) is number 4
    ids    = linear, written out in `counts`                          which is (1, 1, 0)

Blocks start in the order of that number, so a block that waits for an earlier one still gets its answer. The grid must
have fewer than 2**31 blocks and no clusters, and the PTX must not rely on an id or a count being small.
"""

import re

from shmemdoctor.ptx.syntax import parse

# In a launch with no clusters, each block is a cluster of its own.
_READ = re.compile(r"%(n?)(?:ctaid|clusterid)\b(?:\.([xyz])\b)?")
_AXES = "xyz"


class UnfoldableError(Exception):
    """The kernel cannot be folded. The message is a clause that can follow "because"."""


def fold(ptx: str, axis: int) -> str:
    """Returns the kernel for a launch in which `axis` has changed places with axis 0."""
    module = parse(ptx)
    text = module.text
    if "clusterlaunchcontrol" in text:
        raise UnfoldableError("it takes over the work of other blocks, whose ids cannot be folded")
    for function in sorted([module.kernel, *module.helpers], key=lambda one: -one.opening):
        body, reads = _READ.subn(_folded_name, text[function.opening + 1 : function.closing])
        if reads:
            text = text[: function.opening + 1] + _prologue(axis) + body + text[function.closing :]
    return text


def _folded_name(read: re.Match[str]) -> str:
    is_count, axis = read.groups()
    if not axis:
        raise UnfoldableError(f"it reads {read[0]} as a whole")
    return f"%fold_count_{axis}" if is_count else f"%fold_id_{axis}"


def _prologue(axis: int) -> str:
    """The assembler drops whatever a function does not read."""
    launched = list(_AXES)
    launched[0], launched[axis] = launched[axis], launched[0]
    counts = dict(zip(_AXES, launched, strict=True))
    return f"""
    .reg .b32 %fold_id_x, %fold_id_y, %fold_id_z, %fold_count_x, %fold_count_y, %fold_count_z, %fold_linear;
    mov.u32 %fold_count_x, %nctaid.{counts["x"]};
    mov.u32 %fold_count_y, %nctaid.{counts["y"]};
    mov.u32 %fold_count_z, %nctaid.{counts["z"]};
    mov.u32 %fold_id_x, %ctaid.x;
    mov.u32 %fold_id_y, %ctaid.y;
    mov.u32 %fold_id_z, %ctaid.z;
    mad.lo.u32 %fold_linear, %fold_id_z, %fold_count_{launched[1]}, %fold_id_y;
    mad.lo.u32 %fold_linear, %fold_linear, %fold_count_{launched[0]}, %fold_id_x;
    rem.u32 %fold_id_x, %fold_linear, %fold_count_x;
    div.u32 %fold_linear, %fold_linear, %fold_count_x;
    rem.u32 %fold_id_y, %fold_linear, %fold_count_y;
    div.u32 %fold_id_z, %fold_linear, %fold_count_y;
"""
