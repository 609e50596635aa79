"""Describes a Triton launch that has just failed on a real GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, OutOfResources

from shmemdoctor.files.fixes import DIGEST_LENGTH, Entry
from shmemdoctor.languages.interface import Effects, Failure, Measure
from shmemdoctor.languages.triton.compat.compiler import caches
from shmemdoctor.languages.triton.compat.launcher import functions
from shmemdoctor.languages.triton.compat.launcher.layers import Call, Route, layers_of
from shmemdoctor.languages.triton.compat.launcher.watching import may_be_avoided
from shmemdoctor.languages.triton.compat.target import current_arch
from shmemdoctor.languages.triton.fixes import applying
from shmemdoctor.languages.triton.fixes.override import listed_config
from shmemdoctor.languages.triton.source.identity import identity_of
from shmemdoctor.languages.triton.source.roles import roles_of
from shmemdoctor.model import Device, Excess, Fix


class TritonFailure(Failure):
    language, overflow_name, is_ranked = "triton", "OutOfResources", True

    def __init__(self, kernel: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], error: Exception) -> None:
        self._call, self._layers, self.error = Call(kernel, arguments, keywords), layers_of(kernel), error
        self.name, self.source = self._layers[-1].__name__, identity_of(self._layers[-1]).digest[:DIGEST_LENGTH]
        self.identity, self.excess = (kernel, str(error)), excess_in(error)

    def device(self) -> Device:
        return current_device()

    def effects(self) -> Effects:
        return effects_of(self._call)

    def launcher(self, fix: Fix, copy: Callable[[Any], Any]) -> Callable[[], object] | None:
        tuner = next((layer for layer in self._layers if isinstance(layer, Autotuner)), None)
        if fix.recipe is None or fix.wiring is None or (tuner and not listed_config(tuner, fix.recipe.config)):
            return None
        route = Route(self._call.layer, tuner and listed_config(tuner, fix.recipe.config), fix.recipe.change)
        call, grid = self._call.with_tensors(copy), fix.wiring.grid

        def launch() -> None:
            arguments, keywords = route.follow(call.arguments, call.keywords)  # which runs the config's hook
            type(route.function).run(route.function, *arguments, **{**keywords, "grid": grid})

        return launch

    def replay(self, copy: Callable[[Any], Any]) -> Callable[[], object]:
        return functools.partial(self._replay, self._call.with_tensors(copy))

    def _replay(self, call: Call) -> None:
        caches.keep_binaries()
        for layer in self._layers:
            vars(layer).pop("run", None)
            if isinstance(layer, Autotuner):
                layer.cache = {}
        functions.forget_kernels(self._layers[-1])
        call.layer.run(*call.arguments, **call.keywords)

    def is_current(self, entry: Entry) -> bool:
        tuners = (layer for layer in self._layers if isinstance(layer, Autotuner))
        return all(listed_config(tuner, entry.recipe.config) for tuner in tuners)

    def retry(self, entries: Sequence[Entry], measure: Measure, on_use: Callable[[Entry], object]) -> tuple[Any] | None:
        if not (own := [entry for entry in entries if entry.recipe.layers == len(self._layers) - 1]):
            return None
        applying.install_heals(self._call.layer, own, measure, on_use)
        try:
            return (self._call.layer.run(*self._call.arguments, **self._call.keywords),)
        except Exception as error:
            if may_be_avoided(error):
                return None
            raise


def excess_in(error: Exception) -> Excess | None:
    if not isinstance(error, OutOfResources):
        return None
    return Excess(error.name.replace(" ", "_"), error.required, error.limit)


def effects_of(call: Call) -> Effects:
    function = layers_of(call.layer)[-1]
    roles = roles_of(function)
    return Effects(function.__name__, call.named, roles.written, (), roles.follows_addresses)


def current_device() -> Device:
    driver = triton.runtime.driver.active
    known = driver.utils.get_device_properties(driver.get_current_device())
    return Device("this GPU", current_arch(), known["max_shared_mem"], multiprocessors=known["multiprocessor_count"])
