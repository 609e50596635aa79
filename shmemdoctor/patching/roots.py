"""Chooses the folder in which a patch is applied, since `git apply` takes no path that leads out of it."""

from pathlib import Path

from shmemdoctor.projects import installed_root


def root_of(file: Path, working: Path) -> Path:
    """An installed library's files are named as in its own repository, so that the patch serves there too."""
    installed = installed_root(file)
    if installed or file.is_relative_to(working):
        return installed or working
    repository = next((one for one in file.parents if (one / ".git").exists()), None)
    return repository or next(one for one in file.parents if not (one / "__init__.py").exists())
