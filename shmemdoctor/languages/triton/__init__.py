"""Puts Triton behind the language interface. `language.py` is the way in."""

from shmemdoctor.languages import Abilities

ABILITIES = Abilities(
    title="Triton",
    libraries=("triton",),
    compiles_with_triton=True,
    measured_on=("nvidia", "amd"),
    by_hand="Lower num_stages where the kernel is launched or in its autotune configs.",
    fewer_stages_on=("nvidia", "amd"),
    swap_on=("nvidia",),
    folds_grids_on=("nvidia",),
    caps_registers_on=("nvidia",),
    heals_tensor_memory=True,
    healing_hooks={"triton": "shmemdoctor.healing.triton_hooks:install"},
    searches_edits=True,
    tests_edits=True,
    ranks_edits=True,
    stores_edits=True,
    patches_edits=True,
    executes=True,
    runs_as_device=True,
)
