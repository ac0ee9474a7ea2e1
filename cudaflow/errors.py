"""The exception families, and the table that sorts CUDA's error codes into them."""

from __future__ import annotations


class CudaflowError(Exception):
    """The base of every error that cudaflow defines."""


class ClosedError(CudaflowError, ValueError):
    """A closed resource, or a removed node, was used."""


class BrokenError(CudaflowError, RuntimeError):
    """A failed capture damaged this graph, and CUDA leaves no way back."""


class OwnershipError(CudaflowError, ValueError):
    """An object was used outside the graph or thread that it belongs to."""


class CaptureError(CudaflowError, RuntimeError):
    """A call is not possible during a capture, or the capture failed."""


class CompileError(CudaflowError, RuntimeError):
    """A kernel did not compile. `log` has the compiler's output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class LabelError(CudaflowError, KeyError, ValueError):
    """No node has this label, or several do."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


class WaitTimeoutError(CudaflowError, TimeoutError):
    """A wait ran out of time. The work goes on."""


class EmptyCaptureWarning(UserWarning):
    """A capture ended without recording anything."""


class CudaError(CudaflowError, RuntimeError):
    """CUDA refused a call, or cudaflow refused one that CUDA would have.

    `code` and `name` are the `cudaError_t`. `call` is the runtime function that returned it, or
    None where cudaflow refused first; the code is then the usual one of the family.
    """

    code = 999
    name = "cudaErrorUnknown"
    call: str | None = None


class NoDeviceError(CudaError):
    """There is no driver or GPU that this process can use."""

    code, name = 100, "cudaErrorNoDevice"


class InvalidValueError(CudaError, ValueError):
    """CUDA rejected an argument, or an object in the wrong state."""

    code, name = 1, "cudaErrorInvalidValue"


class OutOfMemoryError(CudaError, MemoryError):
    """An allocation failed, even after unreachable resources were released."""

    code, name = 2, "cudaErrorMemoryAllocation"


class NotSupportedError(CudaError, NotImplementedError):
    """CUDA, this driver, these bindings or the simulator cannot do this."""

    code, name = 801, "cudaErrorNotSupported"


class NotPermittedError(CudaError):
    """CUDA may not be called from here, such as from a host callback."""

    code, name = 800, "cudaErrorNotPermitted"


class NotReadyError(CudaError):
    """A result was asked for before the work had finished."""

    code, name = 600, "cudaErrorNotReady"


class LaunchError(CudaError, ValueError):
    """A kernel cannot run with this grid, block, cluster or shared memory."""

    code, name = 9, "cudaErrorInvalidConfiguration"


class BinaryError(CudaError, ValueError):
    """A cubin or PTX did not load, or lacks the kernel."""

    code, name = 200, "cudaErrorInvalidKernelImage"


class GraphUpdateError(CudaError, ValueError):
    """An executable cannot take this update, and is as it was.

    `reason` says what differs. `node` is the node at fault, where there is one. It belongs to this
    process, so it is None after pickling.
    """

    code, name = 910, "cudaErrorGraphExecUpdateFailure"
    reason = ""
    node: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, vars(self) | {"node": None}


class CudaCaptureError(CudaError, CaptureError):
    """One of CUDA's own capture errors."""

    code, name = 901, "cudaErrorStreamCaptureInvalidated"


class DriverError(CudaError):
    """The driver, the operating system or a service around them failed."""


class FatalDeviceError(CudaError):
    """The GPU faulted. Every later CUDA call in this process fails."""

    code, name = 719, "cudaErrorLaunchFailure"


# By number, because the names differ between versions of the bindings.
_CODES: dict[type[CudaError], tuple[int, ...]] = {
    NoDeviceError: (3, 34, 35, 46, 100, 102, 103, 127, 802, 803, 804),
    InvalidValueError: (
        *(1, 12, 13, *range(16, 29), 32, 37, 101, 201, *range(205, 209), *range(210, 214), 216),
        *(219, 400, 401, 402, 704, 705, 708, 712, 713, 914, 915),
    ),
    OutOfMemoryError: (2,),
    NotSupportedError: (10, 31, 36, 215, 217, 224, 225, 711, 801, 811, 812),
    NotPermittedError: (800,),
    NotReadyError: (600, 909),
    LaunchError: (9, 52, *range(65, 70), 701, 703, 720, 912),
    BinaryError: (43, 44, 45, 98, 200, 209, 218, 221, 222, 223, 227, 300, 302, 303, 500, 913),
    GraphUpdateError: (910,),
    CudaCaptureError: (*range(900, 909), 918),
    DriverError: (*range(4, 9), 49, 301, 304, *range(805, 810), 917, 919, 999, 10000),
    FatalDeviceError: (53, 214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911),
}
_FAMILIES = {code: family for family, codes in _CODES.items() for code in codes}

_SIMULATE = "To run without a GPU, set CUDAFLOW_SIMULATE=1 before importing cudaflow."
FORK_ADVICE = (
    "CUDA does not survive fork(): start worker processes with "
    "multiprocessing.get_context('spawn')."
)
_ADVICE_BY_CODE = {
    3: FORK_ADVICE,
    35: "The NVIDIA driver is missing, or older than these CUDA bindings "
    f"(cudaflow[cu12] suits a CUDA 12 driver). {_SIMULATE}",
    36: "Upgrade the NVIDIA driver.",
    100: f"The driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES. {_SIMULATE}",
    209: "Compile it for this device's compute capability.",
    222: "The PTX is newer than the driver: load a cubin, or upgrade the driver.",
    500: 'Give the name as the binary has it: mangled, unless the kernel is extern "C".',
    701: "Use a smaller block: this one needs more registers than a multiprocessor has.",
    720: "All blocks of a cooperative launch must be resident at once: use a smaller grid.",
    904: "Make the capturing stream wait for every stream that joined the capture.",
    906: "The legacy stream cannot be used while a blocking stream is capturing.",
    912: "The cluster must divide the grid. Whether it may have more than 8 blocks depends on the "
    "device and on each block's resources: reduce cluster, block or shared_bytes.",
}
_ADVICE_BY_FAMILY: dict[type[CudaError], str] = {
    NoDeviceError: _SIMULATE,
    OutOfMemoryError: "Close the memory, graphs and executables that are no longer needed.",
    NotPermittedError: "A host callback must not call CUDA.",
    CudaCaptureError: "Code that synchronizes, allocates or frees must run outside the capture.",
    FatalDeviceError: "Earlier work faulted and the CUDA context is dead: the process must "
    "restart. compute-sanitizer can find the kernel.",
}


def from_code(code: int, name: str, meaning: str, call: str, doing: str) -> CudaError:
    """Build the error for `code`, which `call` returned while cudaflow tried `doing`."""
    family = _FAMILIES.get(code, CudaError)
    advice = _ADVICE_BY_CODE.get(code) or _ADVICE_BY_FAMILY.get(family, "")
    error = family(f"Could not {doing}: {call} returned {name} ({meaning}). {advice}".rstrip())
    error.code, error.name, error.call = code, name, call
    return error
