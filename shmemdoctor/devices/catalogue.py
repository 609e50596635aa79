"""Reads catalogue.json into `Device` records."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from shmemdoctor.model.device import Device

PATH = Path(__file__).with_name("catalogue.json")
COMMON = ("T4", "A100", "RTX 3090", "RTX 4090", "H100", "B200", "RTX 5090", "MI300X")


@cache
def products() -> tuple[Device, ...]:
    """Returns every product, ordered by architecture."""
    entries = {entry["name"]: entry for entry in _data()["products"]}
    devices = []
    for name, entry in entries.items():
        architecture = _data()["architectures"][entry["arch"]]
        figures = architecture["limits"] | architecture.get("rates", {})
        nominal = entries[architecture["representative"]] | entry
        devices.append(
            Device(
                name=name,
                arch=entry["arch"],
                driver_name=entry["driver_name"],
                multiprocessors=nominal["multiprocessors"],
                memory=nominal["memory_gib"] * 2**30,
                **{field: figure["value"] for field, figure in figures.items()},
            )
        )
    return tuple(devices)


def representatives() -> tuple[Device, ...]:
    """Returns one product for each architecture."""
    return _named(*(entry["representative"] for entry in _data()["architectures"].values()))


def architectures() -> tuple[Device, ...]:
    """Returns every architecture, named `sm_89` or `gfx942`. To a script it looks like its representative."""
    return tuple(replace(device, name=device.arch) for device in representatives())


def relatives() -> tuple[Device, ...]:
    """Returns the architectures that have no listed product, each with the limits of a close one."""
    entries = _data()["architectures"]
    pairs = ((device, arch) for device in architectures() for arch in entries[device.arch].get("relatives", ()))
    return tuple(replace(device, name=arch, arch=arch) for device, arch in pairs)


def common_devices() -> tuple[Device, ...]:
    """Returns the products that `common` stands for."""
    return _named(*COMMON)


def aliases(device: Device) -> tuple[str, ...]:
    """Returns other names of a product or an architecture, where no rule could derive them."""
    return tuple(_entry_of(device).get("aliases", ()))


def variants(device: Device) -> tuple[Device, ...]:
    """Returns the product as it is under each of its other driver names."""
    own = _entry_of(device).get("variants", {})
    return tuple(replace(device, driver_name=name, multiprocessors=count) for name, count in own.items())


def generations() -> dict[str, tuple[str, ...]]:
    """Returns the architectures behind a name such as Ampere, including some that the catalogue lacks."""
    return {name: tuple(archs) for name, archs in _data()["generations"].items()}


def _entry_of(device: Device) -> dict[str, Any]:
    entries = _data()["architectures"] | {entry["name"]: entry for entry in _data()["products"]}
    return dict(entries.get(device.name, {}))


def _named(*names: str) -> tuple[Device, ...]:
    by_name = {device.name: device for device in products()}
    return tuple(by_name[name] for name in names)


@cache
def _data() -> dict[str, Any]:
    data: dict[str, Any] = json.loads(PATH.read_text(encoding="utf-8"))
    return data
