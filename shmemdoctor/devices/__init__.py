"""Knows the GPUs that can be checked for, and the names that select them."""

from shmemdoctor.devices.catalogue import COMMON, architectures, common_devices, products, representatives
from shmemdoctor.devices.names import find_device, resolve_devices

__all__ = ["COMMON", "architectures", "common_devices", "find_device", "products", "representatives", "resolve_devices"]
