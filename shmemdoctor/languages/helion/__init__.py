"""Follows the kernels of Helion, which generates Triton from a function and a `helion.Config`."""

from shmemdoctor.languages import Abilities

ABILITIES = Abilities(
    title="Helion",
    libraries=("helion",),
    compiles_with_triton=True,
    measured_on=("nvidia", "amd"),
    by_hand="Lower num_stages or block_sizes in the kernel's helion.Config.",
    fewer_stages_on=("nvidia", "amd"),
    swap_on=("nvidia",),
    folds_grids_on=("nvidia",),
    caps_registers_on=("nvidia",),
    heals_tensor_memory=True,
    healing_hooks={"helion.runtime": "shmemdoctor.healing.triton_hooks:hook_helion"},
    searches_edits=True,
    ranks_edits=True,
    stores_edits=True,
    executes=True,
    runs_as_device=True,
)
