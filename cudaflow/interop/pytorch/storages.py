"""Retaining PyTorch's storages.

A reference keeps a storage alive, but `resize_` still frees its memory. So each launch checks that
the memory has not moved, and `record_stream` protects the launches that are already queued.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from ...errors import ClosedError
from ..arrays import Storage

# A storage's Python object, with the address and size that it had when it was retained.
type StorageKey = tuple[Any, int, int]


def is_orphan(storage: Any) -> bool:
    """Return whether no tensor uses `storage` any more."""
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) == 1)


def get_storage_key(storage: Any) -> StorageKey:
    return storage, storage.data_ptr(), storage.nbytes()


def _raise_resized() -> NoReturn:
    raise ClosedError("The storage of a tensor that this work uses has been resized.")


def _record_current_stream(storages: Iterable[Any], device: int, recorded: set[int]) -> None:
    """Delay the reuse of `storages` until the current stream, which waits for our work, is past it.

    `recorded` has the handles of the streams for which that has been done.
    """
    torch = sys.modules["torch"]
    if (handle := torch._C._cuda_getCurrentRawStream(device)) in recorded:
        return
    stream = torch.cuda.current_stream(device)
    # The id of an external stream is its handle. It may be destroyed before the storage is.
    if not handle or stream.stream_id != handle:
        tensor = torch.empty(0, dtype=torch.uint8, device=device)
        # The cudaMallocAsync back end warns if `stream` is the one that allocated the storage.
        is_quiet = torch.cuda.get_allocator_backend() == "native"
        with contextlib.nullcontext() if is_quiet else warnings.catch_warnings(action="ignore"):
            for storage in storages:
                if storage.device == tensor.device and storage.resizable():
                    torch._C.TensorBase.record_stream(tensor.set_(storage), stream)
    recorded.add(handle)


class TorchStorage(Storage):
    """The storage of one operand."""

    __slots__ = ("_device", "_recorded_streams")

    def __init__(self, storage: Any, current_stream: Callable[[int], object]) -> None:
        super().__init__(*get_storage_key(storage), storage.is_cuda, current_stream)
        self._device = storage.device.index
        self._recorded_streams: set[int] = set()

    def _is_in_place(self) -> bool:
        return bool(self.owner.data_ptr() == self.address and self.owner.nbytes() == self.nbytes)

    def covers(self, address: int, nbytes: int) -> bool:
        return super().covers(address, nbytes) and self._is_in_place()

    def is_orphan(self) -> bool:
        return is_orphan(self.owner)

    def prepare(self, stream: int) -> None:
        if not self._is_in_place():
            _raise_resized()
        if self.on_device:
            _record_current_stream((self.owner,), self._device, self._recorded_streams)


class StorageSet:
    """The storages that a graph's operators use. It is checked without a loop in Python."""

    def __init__(self, keys: Iterable[StorageKey], device: int) -> None:
        self._storages, self._addresses, self._sizes = map(list, zip(*keys, strict=True))
        self._device = device
        self._recorded_streams: set[int] = set()

    def prepare(self) -> None:
        storage_type = type(self._storages[0])
        if (
            list(map(storage_type.data_ptr, self._storages)) != self._addresses
            or list(map(storage_type.nbytes, self._storages)) != self._sizes
        ):
            _raise_resized()
        _record_current_stream(self._storages, self._device, self._recorded_streams)
