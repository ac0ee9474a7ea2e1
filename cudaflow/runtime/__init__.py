"""The runtime door: the only importer of `cuda.bindings`, and the checked way to call it."""

from .bindings import BINDINGS_VERSION, NAMES_CONDITIONALS, SIMULATED, header_directories, nvrtc, rt
from .calls import call, device_count, failure, require
from .process import barred, check_allowed, host_callback, is_allowed
from .scopes import (
    Harmless,
    OnDevice,
    get_current_device,
    is_current,
    restore_device,
    select_device,
    used_devices,
)

if SIMULATED:
    from .simulator import install

    install()

__all__ = [
    "BINDINGS_VERSION",
    "NAMES_CONDITIONALS",
    "SIMULATED",
    "Harmless",
    "OnDevice",
    "barred",
    "call",
    "check_allowed",
    "device_count",
    "failure",
    "get_current_device",
    "header_directories",
    "host_callback",
    "is_allowed",
    "is_current",
    "nvrtc",
    "require",
    "restore_device",
    "rt",
    "select_device",
    "used_devices",
]
