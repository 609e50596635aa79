"""Measures the kernels of NVIDIA's CuTe DSL, and swaps them. It searches for no settings."""

from shmemdoctor.languages import Abilities

ABILITIES = Abilities(
    title="CuTe DSL",
    libraries=("cutlass.cute",),
    measured_on=("nvidia",),
    by_hand="Give the kernel a smaller tile or fewer stages. In a library, try a smaller head size or another backend.",
    swap_on=("nvidia",),
    healing_hooks={"cutlass.cute": "shmemdoctor.languages.cute.healing:install"},
)
