"""Measures TileLang's kernels with its own lowering. Nothing here imports it before the program has."""

from shmemdoctor.languages import Abilities

ABILITIES = Abilities(
    title="TileLang",
    libraries=("tilelang",),
    measured_on=("nvidia",),
    by_hand="Give the kernel fewer stages in T.Pipelined, or fewer or smaller T.alloc_shared buffers. "
    "In a library, try a smaller head or chunk size; otherwise it takes a change by its authors, or a larger GPU.",
    fewer_stages_on=("nvidia",),
    swap_on=("nvidia",),
    healing_hooks={"tilelang": "shmemdoctor.languages.tilelang.healing:install"},
    searches_edits=True,
    stores_edits=True,
    executes=True,
)
