"""Writes paths as a project knows them, wherever it is checked out."""

import os
from pathlib import Path
from typing import Any


def project_root(path: Path, marks: tuple[str, ...] = (".git", "pyproject.toml")) -> Path | None:
    return next(
        (folder for folder in (path, *path.parents) if any(os.path.exists(folder / mark) for mark in marks)), None
    )


def installed_root(file: Path) -> Path | None:
    """Returns the folder of installed libraries that holds a file, if one does."""
    return next((folder for folder in file.parents if folder.name in ("site-packages", "dist-packages")), None)


def project_path(path: Path) -> str:
    """Makes a path relative to its project, or else to the working folder. Any other file keeps only its name."""
    path = Path(os.path.abspath(path))
    root = project_root(path.parent) or Path.cwd()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name


def without_checkout(text: str) -> str:
    """Takes the checkout's folder out of an argument, which may hold a path."""
    root = str(project_root(Path.cwd()) or Path.cwd()).rstrip(os.sep)
    return text.replace(root + os.sep, "") if root else text


def module_of(function: Any) -> str:
    name, file = str(function.__module__), function.__code__.co_filename.partition(":cell ")[0]
    return project_path(Path(file)) if name in ("__main__", "__mp_main__", "<run_path>") else name
