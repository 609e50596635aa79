"""Captures the kernels that `torch.compile` generates."""

from shmemdoctor.languages import Abilities

ABILITIES = Abilities(
    title="torch.compile",
    libraries=("torch._inductor.compile_fx",),
    compiles_with_triton=True,
    measured_on=("nvidia", "amd"),
    overflow_prefix="InductorError: RuntimeError: No valid triton configs. ",
    by_hand="Leave that part uncompiled with torch.compiler.disable, or try another release of torch.",
    fewer_stages_on=("nvidia", "amd"),
    swap_on=("nvidia",),
    folds_grids_on=("nvidia",),
    caps_registers_on=("nvidia",),
    heals_tensor_memory=True,
    healing_hooks={
        "torch._inductor.runtime.triton_heuristics": "shmemdoctor.healing.inductor_hooks:hook_launchers",
        "torch._inductor.select_algorithm": "shmemdoctor.healing.inductor_hooks:hook_selection",
    },
    searches_edits=True,
    why_unranked="its grid and arguments are in the hands of torch.compile",
    stores_edits=True,
    why_unpatched="torch.compile makes its launch",
    edits_are_options=True,
    executes=True,
    runs_as_device=True,
)
