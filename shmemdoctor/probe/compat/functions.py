"""A JIT function's own cache of compiled kernels."""

import copy
from collections import defaultdict
from typing import Any


def private_copy(function: Any) -> Any:
    """The same kernel with an empty cache."""
    twin = copy.copy(function)
    vars(twin).pop("run", None)
    if hasattr(twin, "device_caches"):  # from 3.3
        twin.device_caches = defaultdict(twin.create_binder)
    else:
        twin.cache, twin.binder = defaultdict(dict), None
    return twin
