"""Pointer-free descriptions of nodes."""

from __future__ import annotations

from typing import Literal

import attrs

type Direction = Literal["host_to_host", "host_to_device", "device_to_host", "device_to_device"]
type ConditionalKind = Literal["if", "while", "switch"]

# In the order of cudaMemcpyKind.
DIRECTIONS: tuple[Direction, ...] = (
    "host_to_host",
    "host_to_device",
    "device_to_host",
    "device_to_device",
)


def direction(source: str, destination: str) -> Direction:
    """The direction between two spaces. Managed memory counts as the device's."""
    on_device = "device", "managed"
    return DIRECTIONS[2 * (source in on_device) + (destination in on_device)]


@attrs.frozen
class Params:
    """What a node does. It is a copy, with no address or handle in it."""


@attrs.frozen
class EmptyParams(Params):
    pass


@attrs.frozen
class KernelParams(Params):
    """`name` is mangled if another library added the kernel and it is not extern "C"."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int


@attrs.frozen
class CopyParams(Params):
    nbytes: int
    direction: Direction
    height: int = 1
    depth: int = 1


@attrs.frozen
class FillParams(Params):
    """`value` is the element that is written, or its bits where another library added the node."""

    nbytes: int
    element_size: int
    value: object = attrs.field(eq=lambda value: "NaN" if value != value else value)
    height: int = 1


@attrs.frozen
class EventParams(Params):
    has_event: bool


@attrs.frozen
class CallParams(Params):
    has_callback: bool
    has_user_data: bool


@attrs.frozen
class ChildParams(Params):
    node_count: int
    root_count: int
    edge_count: int


@attrs.frozen
class AllocParams(Params):
    nbytes: int
    device: int
    access_count: int


@attrs.frozen
class FreeParams(Params):
    has_pointer: bool


@attrs.frozen
class ConditionalParams(Params):
    kind: ConditionalKind
    body_count: int


@attrs.frozen
class SemaphoreParams(Params):
    count: int


@attrs.frozen
class OpaqueParams(Params):
    """`type_code` is the `cudaGraphNodeType`, or None if the runtime has no name for it."""

    type_code: int | None
