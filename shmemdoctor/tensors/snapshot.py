"""Makes a private copy of a launch's tensors, with random numbers wherever its own would prove nothing."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import bytes_of, on_plain_cpu, tensors_of

MAX_BYTES = 256 << 20


class NoDataError(Exception):
    pass


class TensorSnapshot:
    def __init__(self, named: Mapping[str, Any], written: Collection[str], *, positive: bool) -> None:
        self.names: list[str] = []
        self.dtypes: list[Any] = []
        self.storages: list[Any] = []
        self._indices: dict[int, int] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._positive = positive
        with on_plain_cpu():
            originals = {id(storage): storage for storage in marks.storages_in(tensors_of(named.values()))}
            if sum(storage.nbytes() for storage in originals.values()) > MAX_BYTES:
                raise NoDataError(f"its tensors take more than {MAX_BYTES >> 20} MiB, too much for the CPU interpreter")
            for name, value in named.items():
                for tensor in tensors_of([value]):
                    self._adopt(name, tensor, is_output=name in written)
        self.before = [bytes_of(storage).copy() for storage in self.storages]
        self.digest = hashlib.sha256(b"".join(hashlib.sha256(data).digest() for data in self.before)).hexdigest()

    def index_of(self, tensor: Any) -> int | None:
        return self._indices.get(id(marks.storage_of(tensor)))

    def reset(self) -> None:
        for storage, before in zip(self.storages, self.before, strict=True):
            bytes_of(storage)[:] = before

    def changes(self) -> dict[int, Any]:
        """Returns the bytes of each storage that is no longer as it was."""
        now = map(bytes_of, self.storages)
        return {index: data.copy() for index, data in enumerate(now) if not np.array_equal(data, self.before[index])}

    def _adopt(self, name: str, tensor: Any, *, is_output: bool) -> None:
        if self.index_of(tensor) is not None:
            return
        original = marks.storage_of(tensor)
        uncomputed = bool(marks.origins_of([original]))
        flat = torch.empty(0, dtype=tensor.dtype).set_(original).clone()
        if tensor.is_floating_point() and flat.numel():
            self._enliven(flat, entirely=uncomputed)
        elif uncomputed and not is_output:
            raise NoDataError(f"its integer input {name} comes from a kernel that did not run")
        for storage in (original, flat.untyped_storage()):
            self._indices[id(storage)] = len(self.storages)
        self.names.append(name)
        self.dtypes.append(tensor.dtype)
        self.storages.append(flat.untyped_storage())

    def _enliven(self, flat: Any, *, entirely: bool) -> None:
        """Zeros and constants hide what a smaller tile leaves out; in an output, they hide what it does not write."""
        values = flat.float()
        noise = torch.rand(flat.shape, generator=self._generator)
        noise = noise * 0.5 + 0.25 if self._positive else noise - 0.5
        is_constant = flat.numel() > 1 and bool((values == values[0]).all()) and bool(values[0].isfinite())
        flat.copy_(noise if entirely or is_constant else torch.where(values == 0, noise, values))

    def view(self, tensor: Any) -> Any:
        storage = self.storages[self.index_of(tensor) or 0]
        return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
