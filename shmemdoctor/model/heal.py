"""Describes a heal, which changes only a kernel's binary, and how a case ran with a heal or an edit."""

from dataclasses import dataclass

HEALABLE = ("shared_memory", "tensor_memory")


@dataclass(frozen=True)
class Execution:
    """Describes a case as it ran on a GPU with a heal, or with one working setting."""

    correct: bool
    max_error: float | None
    """This is the largest absolute difference from the torch reference."""
    milliseconds: float | None
    """This launch alone took so long on the local card."""


@dataclass(frozen=True)
class Heal:
    """Describes the binary that takes the place of one that does not fit. The launch stays as it is."""

    shared: int
    stages: int
    """No loop is pipelined deeper than this."""
    stages_before: int
    swapped: int = 0
    """Each block keeps this many bytes in global memory instead of shared memory."""
    space: int = 0
    """All blocks together take this much global memory for that."""
    has_older_instructions: bool = False
    """Says whether it multiplies matrices as an older GPU does, so that the last bits may differ."""
    config: int = 0
    """This is the index of the launch's config that is healed."""
    is_caught: bool = False
    """Says whether the program catches the error, so that `run` may have to be told to heal it."""
    execution: Execution | None = None

    @property
    def changes(self) -> list[str]:
        """Returns what is different about the binary, each in a few words."""
        changes = []
        if self.stages != self.stages_before:
            changes.append(f"stages {self.stages_before} -> {self.stages}")
        if self.swapped:
            changes.append(f"{self.swapped} B swapped")
        if self.has_older_instructions:
            changes.append("older matrix instructions")
        return changes
