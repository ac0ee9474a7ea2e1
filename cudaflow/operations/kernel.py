"""Kernels, and launches of them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, SupportsIndex

from numpy.typing import DTypeLike

from ..interop import dlpack
from ..kernels.binary import has_globals, parameter_sizes
from ..kernels.compiler import Compiled, compile_kernel
from ..kernels.function import Function, Geometry
from ..kernels.signature import Signature, Symbolic
from ..ownership import Lane, Native
from ..resources.device import Device, DeviceLike, device_index
from ..resources.resource import Resource
from ..runtime import call, device_count, failure, rt
from ..values import ShapeLike, instance, record
from .operation import Launcher, Operation
from .params import KernelParams


def compile_for(source: str, name: str, options: Sequence[str], device: int) -> Compiled:
    major, minor = Device(device).capability
    return compile_kernel(source, name, options, f"sm_{major}{minor}")


class Program:
    """A kernel's code, loaded on each device when that first needs it."""

    def __init__(self, build: Callable[[int], Compiled], device: int) -> None:
        self._build = build
        self.functions: dict[int, Function] = {}
        self.handle = self.on(device).kernel

    def on(self, device: int) -> Function:
        if device not in self.functions:
            self.functions.setdefault(device, Function.load(self._build(device), device))
        return self.functions[device]

    def bind(
        self,
        device: int,
        args: Sequence[Any],
        grid: Any,
        block: Any,
        shared_bytes: Any,
        cooperative: Any,
        cluster: Any,
    ) -> BoundKernel:
        function = self.functions.get(device) or self.on(device)
        packed, operands, natives = function.signature.pack(args, device)
        natives.append(function)
        shape = function.geometry(grid, block, shared_bytes, cooperative, cluster)
        launch = BoundKernel(device, natives, self, function, shape, packed, args, operands)
        if not shape.is_portable and shape not in function.supported_geometries:
            # The bindings cannot query the maximum cluster size. A trial instantiation lets CUDA
            # reject it here, and not after a node of the caller's graph has been changed.
            Launcher.create(launch)
            function.supported_geometries.add(shape)
        return launch


class Kernel(Resource[Program]):
    """A `__global__` function, compiled from CUDA C or from a `Path` to some.

    `name` is as C++ spells it: "axpy", "ns::scale<float>". `options` go to NVRTC. The kernel is
    compiled for `device` at once, and for another when it is first launched there.
    """

    __slots__ = ("_signature",)

    def __init__(
        self,
        source: str | bytes | os.PathLike[str],
        name: str,
        *,
        options: Sequence[str | os.PathLike[str]] = (),
        device: DeviceLike = None,
    ) -> None:
        flags = [options] if isinstance(options, str) else [os.fspath(flag) for flag in options]
        if isinstance(source, os.PathLike):
            flags.append(f"-I{Path(source).resolve().parent}")
            source = Path(source).read_bytes()
        if isinstance(source, bytes):
            source = source.decode(errors="replace")  # Only comments and strings can suffer.
        text = instance(source, "source", str).removeprefix("\ufeff")
        build = functools.partial(compile_for, text, instance(name, "name", str), flags)
        index = device_index(device)
        self._adopt(Program(build, index), index)

    @classmethod
    def from_binary(
        cls,
        binary: bytes | bytearray | memoryview | str | os.PathLike[str],
        name: str,
        signature: str | Sequence[str | DTypeLike],
        *,
        device: DeviceLike = None,
    ) -> Self:
        """Load a cubin or PTX, or a `Path` to one.

        `name` is the symbol, mangled unless it is extern "C". `signature` is the C parameter list,
        such as "float* y, const float* x, int n", or a list in which a struct is its NumPy dtype.
        """
        if isinstance(binary, os.PathLike):
            binary = Path(binary).read_bytes()
        image = binary.encode() if isinstance(binary, str) else memoryview(binary).tobytes()
        image = image.removeprefix("\ufeff".encode())
        stated = Signature.stated(instance(name, "name", str), signature)
        sizes = [parameter.size for parameter in stated.parameters]
        if sizes != (actual := parameter_sizes(image, name)):
            raise ValueError(
                f"The signature {stated} has parameters of {sizes} bytes, "
                f"and the kernel's have {actual}"
            )
        compiled, index = (
            Compiled(image + b"\0", name, stated, has_globals(image), may_cast=True),
            device_index(device),
        )
        return object.__new__(cls)._adopt(Program(lambda _: compiled, index), index)

    def _adopt(self, program: Program, device: int) -> Self:
        super().__init__(program, device)
        self._signature = program.on(device).signature
        return self

    @property
    def name(self) -> str:
        return self._signature.kernel

    @property
    def signature(self) -> tuple[str, ...]:
        """The C type of each parameter."""
        return tuple(map(str, self._signature.parameters))

    def bind(
        self,
        *args: object,
        grid: ShapeLike,
        block: ShapeLike,
        shared_bytes: SupportsIndex = 0,
        cooperative: bool = False,
        cluster: ShapeLike | None = None,
    ) -> BoundKernel:
        """Check and pack a launch once. It holds its arguments, and is cheap to launch."""
        several = device_count() > 1
        places = (
            a.__dlpack_device__() for a in args if several and hasattr(a, "__dlpack_device__")
        )
        device = next((index for kind, index in places if kind == dlpack.CUDA), self._device)
        return self._open().bind(device, args, grid, block, shared_bytes, cooperative, cluster)

    def _natives(self) -> tuple[Native, ...]:
        return tuple(self._open().functions.values())

    def _details(self) -> str:
        return str(self._signature)


@record
class BoundKernel(Operation):
    """A kernel with its arguments and geometry, from `Kernel.bind`."""

    kind = "kernel"
    form = "kernel"

    program: Program
    function: Function
    geometry: Geometry
    packed: bytes
    # As the user gave them, and with the regions that stay usable if the user closes the memory.
    args: Sequence[object]
    operands: Sequence[Any]

    @classmethod
    def revised(
        cls,
        old: Self | None,
        device: int,
        /,
        kernel: KernelLike | None = None,
        *args: Any,
        **geometry: Any,
    ) -> BoundKernel:
        if old is None or isinstance(kernel, BoundKernel):
            return as_launch(device, kernel, args, **geometry)
        program = old.program if kernel is None else instance(kernel, "kernel", Kernel)._open()
        if unknown := geometry.keys() - old._request().keys():
            raise TypeError(f"A kernel node has no setting {unknown.pop()!r}")
        request = (old._request() | geometry).values()
        if args or not program.on(device).signature.parameters:
            return program.bind(device, args, *request)
        new = program.bind(device, old.operands, *request)
        return new._with(old.args, new.operands)

    def _request(self) -> dict[str, Any]:
        names = "grid", "block", "shared_bytes", "cooperative", "cluster"
        return {name: getattr(self.geometry, name) for name in names}

    def with_argument(self, position: int, value: Any) -> BoundKernel:
        args, operands = list(self.args), list(self.operands)
        if not -len(args) <= position < len(args):
            raise IndexError(f"{self.function.signature} has no argument {position}")
        args[position] = operands[position] = value
        if not isinstance(self.operands[position], Symbolic) and (
            packed := self.function.signature.repack(self.packed, position, value)
        ):
            unchanged = self.device, self.natives, self.program, self.function, self.geometry
            return BoundKernel(*unchanged, packed, args, operands)
        return self._with(args, operands)

    def moved(self, move: Callable[[Any], Any]) -> BoundKernel:
        operands = list(map(move, self.operands))
        changes = zip(self.args, self.operands, operands, strict=True)
        return self._with([arg if old is new else new for arg, old, new in changes], operands)

    def _with(self, args: Sequence[Any], operands: Sequence[Any]) -> BoundKernel:
        function = self.function
        packed, operands, natives = function.signature.pack(operands, self.device)
        natives.append(function)
        return BoundKernel(
            self.device, natives, self.program, function, self.geometry, packed, args, operands
        )

    @property
    def params(self) -> KernelParams:
        shape = self.geometry
        name = self.function.signature.kernel
        return KernelParams(name, shape.grid, shape.block, shape.shared_bytes)

    def obstacle(self, old: Self) -> str | None:
        if self.geometry.attributes != old.geometry.attributes:
            return "its cooperative and cluster settings are fixed"
        new_use, old_use = self.function.device_runtime, old.function.device_runtime
        if added_features := new_use.kernel_features - old_use.kernel_features:
            return (
                f"{self.function} uses {' and '.join(sorted(added_features))} and {old.function} "
                "does not, so the graph must be instantiated again"
            )
        return None

    def enqueue(self, lane: Lane) -> None:
        geometry = self.geometry
        launcher = lane.launchers.get(geometry.launcher_key)
        if launcher is None:
            launcher = lane.launchers[geometry.launcher_key] = Launcher.create(self)
        if launcher.geometry is not geometry or launcher.packed != self.packed:
            launcher.geometry = None
            self.set_in(launcher.handle, launcher.node)
            launcher.packed, launcher.geometry = self.packed, geometry
        (error,) = rt.cudaGraphLaunch(launcher.handle, lane.handle)
        if error:
            raise failure(error, rt.cudaGraphLaunch, "launch", self)

    def _send(self, action: str, native: Callable[..., Any], *args: Any) -> Any:
        """Call `native` while the function's buffer has this launch's arguments."""
        function = self.function
        with function.lock:
            function.arguments[:] = self.packed
            result = native(*args)  # Directly, as on every hot path: `call` takes 0.25 µs.
        if result[0]:
            raise failure(result[0], native, action, self)
        return result

    def add_to(self, graph: Any, dependencies: list[Any]) -> Any:
        add, params = rt.cudaGraphAddKernelNode, self.geometry.params
        _, node = self._send("add", add, graph, dependencies, len(dependencies), params)
        if self.geometry.attributes:
            self._set_attributes(node)
        return node

    def set_on(self, node: Any, old: Self | None) -> None:
        plain = old is not None and not (old.geometry.attributes or self.geometry.attributes)
        if not plain:
            # CUDA checks each change against the rest, so the old attributes must go first.
            set_kernel_attribute(node, "cooperative", False)
            set_kernel_attribute(node, "cluster", None)
        self._send("update a node to", rt.cudaGraphKernelNodeSetParams, node, self.geometry.params)
        if not plain:
            self._set_attributes(node)

    def set_in(self, executable: Any, node: Any) -> None:
        set_params = rt.cudaGraphExecKernelNodeSetParams
        self._send("set up", set_params, executable, node, self.geometry.params)

    def _set_attributes(self, node: Any) -> None:
        if self.geometry.cooperative:
            set_kernel_attribute(node, "cooperative", True)
        if self.geometry.cluster:
            set_kernel_attribute(node, "cluster", self.geometry.cluster)

    def __repr__(self) -> str:
        shape = self.geometry
        cluster = f" cluster={shape.cluster}" if shape.cluster else ""
        return f"<{self.function} grid={shape.grid} block={shape.block}{cluster}>"


type KernelLike = Kernel | BoundKernel


def as_launch(
    device: int,
    kernel: object,
    args: Sequence[Any],
    grid: ShapeLike | None = None,
    block: ShapeLike | None = None,
    shared_bytes: SupportsIndex = 0,
    cooperative: bool = False,
    cluster: ShapeLike | None = None,
) -> BoundKernel:
    """The launch on `device` that a verb's arguments describe."""
    if isinstance(kernel, Kernel):
        if grid is None or block is None:
            raise TypeError(f"Launching {kernel!r} needs grid= and block=")
        program = kernel._state or kernel._refuse()
        return program.bind(device, args, grid, block, shared_bytes, cooperative, cluster)
    if not isinstance(kernel, BoundKernel):
        raise TypeError(f"kernel must be a Kernel or a bound one, not {type(kernel).__name__}")
    if args or shared_bytes or cooperative or not (grid is block is cluster is None):
        raise TypeError(f"{kernel!r} is bound, so it takes no more arguments")
    return kernel if kernel.device == device else BoundKernel.revised(kernel, device)


# Each kernel node attribute's cudaLaunchAttributeID, and its member of the value's union.
_ATTRIBUTES = {
    "cooperative": (2, "cooperative"),
    "cluster": (4, "clusterDim"),
    "cluster_policy": (5, "clusterSchedulingPolicyPreference"),
    "priority": (8, "priority"),
}


def kernel_attribute(node: Any, name: str) -> Any:
    code, member = _ATTRIBUTES[name]
    get = rt.cudaGraphKernelNodeGetAttribute
    union = call(f"read {name} of", "a kernel node", get, node, rt.cudaKernelNodeAttrID(code))
    value = getattr(union, member)
    if name == "cluster":
        return (value.x, value.y, value.z) if value.x else None
    return int(value)


def set_kernel_attribute(node: Any, name: str, value: Any) -> None:
    code, member = _ATTRIBUTES[name]
    union = rt.cudaKernelNodeAttrValue()
    if name == "cluster":
        union.clusterDim.x, union.clusterDim.y, union.clusterDim.z = value or (0, 0, 0)
    else:
        setattr(union, member, value)
    set_ = rt.cudaGraphKernelNodeSetAttribute
    call(f"set {name} of", "a kernel node", set_, node, rt.cudaKernelNodeAttrID(code), union)
