"""What each language declares is what its classes implement."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest

from shmemdoctor import languages
from shmemdoctor.languages.interface import CapturedLaunch, Language

pytestmark = pytest.mark.quick

each_language = pytest.mark.parametrize("name", languages.NAMES)


def launch_module(name):
    return importlib.import_module(f"shmemdoctor.languages.{name}.launch")


def launch_classes(name):
    module = launch_module(name)
    own = [one for _, one in inspect.getmembers(module, inspect.isclass) if one.__module__ == module.__name__]
    return [one for one in own if issubclass(one, CapturedLaunch)]


def launches_implement(name, method):
    return any(getattr(kind, method) is not getattr(CapturedLaunch, method) for kind in launch_classes(name))


def language_implements(name, method):
    return getattr(type(languages.load_all()[name]), method) is not getattr(Language, method)


def test_the_declarations_load_nothing_heavy():
    code = "import sys, shmemdoctor.languages as own; own.all_abilities(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "triton", "numpy", "shmemdoctor.languages.interface"} & set(loaded)


def test_every_package_is_listed():
    packages = {one.name for one in pkgutil.iter_modules(languages.__path__) if one.ispkg}
    assert packages == set(languages.NAMES)


def test_another_language_can_do_nothing():
    assert languages.abilities_of("cuda") == languages.Abilities(title="cuda")


@each_language
def test_heals(name):
    abilities = languages.abilities_of(name)
    assert {*abilities.swap_on, *abilities.fewer_stages_on} <= set(abilities.measured_on)
    assert bool(abilities.healing_hooks) == abilities.is_healed_on("nvidia")
    assert all(callable(pkgutil.resolve_name(hook)) for hook in abilities.healing_hooks.values())
    assert bool(abilities.swap_on) == launches_implement(name, "healing")


@each_language
def test_edits(name):
    abilities = languages.abilities_of(name)
    assert abilities.searches_edits == launches_implement(name, "describe")
    assert abilities.stores_edits == language_implements(name, "apply")
    # Inductor's launches inherit these methods from Triton's, but cannot be made again with another setting.
    is_replayable = all(getattr(kind, "is_replayable", True) for kind in launch_classes(name))
    assert abilities.edits_are_options == (not is_replayable)
    assert abilities.tests_edits == (is_replayable and launches_implement(name, "compare"))
    assert abilities.ranks_edits == (is_replayable and launches_implement(name, "work"))
    assert abilities.patches_edits == ("wiring=" in inspect.getsource(launch_module(name)))


@each_language
def test_a_real_gpu(name):
    abilities = languages.abilities_of(name)
    served_by = launch_classes(name)[0].language  # Inductor's kernels go to Triton's loader
    assert abilities.executes == (language_implements(served_by, "loader") or launches_implement(name, "launcher"))
    assert abilities.runs_as_device == abilities.compiles_with_triton  # only Triton's code is loaded from PTX
