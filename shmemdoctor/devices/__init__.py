"""Knows the GPUs that can be checked for, and the names that select them."""

from shmemdoctor.devices.catalogue import (
    COMMON,
    architectures,
    common_devices,
    examples_of,
    find_device,
    products,
    resolve_devices,
)

__all__ = ["COMMON", "architectures", "common_devices", "examples_of", "find_device", "products", "resolve_devices"]
