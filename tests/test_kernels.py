"""Compiling and loading kernels, and checking their arguments."""

import ml_dtypes
import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.kernels.compiler import compile_kernel
from cudaflow.runtime import header_directories, rt
from kit import ints, read

ONE = {"grid": 1, "block": 1}
STORE = "template <class T> __global__ void store(T* out, T value) { *out = value; }"
SEVEN = 'extern "C" __global__ void seven(int* out) {\n    *out = 7;\n}\n'
PTX = """
.version 7.0
.target sm_70
.address_size 64
.visible .entry put(.param .u64 out, .param .u32 value) {
    .reg .b32 %r; .reg .b64 %p;
    ld.param.u64 %p, [out];
    ld.param.u32 %r, [value];
    st.u32 [%p], %r;
    ret;
}"""


def result_of(stream, kernel, *args, dtype="i4", size=1, **geometry):
    out = cf.DeviceMemory.from_numpy(np.zeros(size, dtype))
    stream.launch(kernel, out, *args, **ONE | geometry)
    return read(out)


def test_the_signature_is_the_compilers():
    source = """
    #define INDEX unsigned long long
    typedef const float* Input;
    namespace ns {
    enum Mode : short { fast };
    struct Pair { int a, b; };
    template <class T, int N>
    __global__ void f(T* __restrict__ a, Input b, const INDEX n, Mode, Pair, const Pair*, void*,
                      /* int fake, */ float4 v, bool, int** table) {}
    }"""
    kernel = cf.Kernel(source, "ns::f<double, 3>")
    assert kernel.name == "ns::f<double, 3>"
    assert kernel.signature == (
        *("double*", "const float*", "unsigned long long", "short", "Pair", "const Pair*"),
        *("void*", "float4", "bool", "void**"),
    )


@pytest.mark.parametrize(
    ("c_type", "dtype", "fitting", "too_big"),
    [
        ("bool", "?", [True, np.True_, 1], [2]),
        ("signed char", "i1", [-128, np.int64(127)], [128]),
        ("int", "i4", [-(2**31), np.uint8(3), True, 4.0, np.array(5)], [2**40, -(2**31) - 1]),
        ("unsigned long long", "u8", [2**64 - 1], [-1, 2**64]),
        ("float", "f4", [1, 0.5, np.float64(2), np.float16(3), np.inf], [1e39, 10**400]),
        ("double", "f8", [1e300, np.float32(0.5), 2**53], [10**400]),
    ],
)
def test_scalars_are_converted_where_they_fit(stream, c_type, dtype, fitting, too_big):
    store = cf.Kernel(STORE, f"store<{c_type}>")
    for value in fitting:
        assert result_of(stream, store, value, dtype=dtype) == value
    for value in too_big:
        with pytest.raises(ValueError, match=rf"Argument 1 .*\({c_type}\).*does not fit"):
            result_of(stream, store, value, dtype=dtype)
    for value in "1", None, ints(1), 1j, np.ones(2), np.complex64(1j), np.array("4"):
        with pytest.raises(TypeError, match=rf"Argument 1 .*\({c_type}\)"):
            result_of(stream, store, value, dtype=dtype)


def test_bad_arguments_queue_nothing(stream):
    axpy, y = kit.kernel("axpy"), cf.DeviceMemory.from_numpy(np.ones(4, "f4"))
    frozen, closed = np.asarray(cf.PinnedMemory.from_numpy(np.ones(4, "f4"))), y[:]
    frozen.flags.writeable = False
    closed.close()
    for args, error, words in (
        ((y, y, 1.0), TypeError, "takes 4 arguments, not 3"),
        ((y, y, 1.0, 4, 5), TypeError, "takes 4 arguments, not 5"),
        ((y, y, 1.0, 2.5), TypeError, r"Argument 3 .*\(int\)"),
        ((y, cf.DeviceMemory(4, "f8"), 1, 4), TypeError, r"Argument 1 .*const float\*.*float64"),
        ((y, cf.DeviceMemory(16), 1, 4), TypeError, "uint8"),
        ((y, np.ones(4, "f4"), 1, 4), TypeError, "from_numpy"),
        ((y, 2.0, 1, 4), TypeError, "expected memory"),
        ((y, 4, 1, 4), TypeError, "no address"),
        ((frozen, y, 1, 4), ValueError, "read-only, and the pointer is not const"),
        ((y, closed, 1, 4), cf.ClosedError, "Argument 1"),
    ):
        with pytest.raises(error, match=words):
            stream.launch(axpy, *args, grid=1, block=4)
    stream.launch(axpy, y, frozen, 2, 4, grid=1, block=4)
    stream.launch(axpy, y, None, 2, 0, grid=1, block=4)
    assert read(y) == [3] * 4


@pytest.mark.parametrize(
    ("geometry", "error", "words"),
    [
        ({"grid": 0}, ValueError, "grid must be"),
        ({"grid": (1, -1)}, ValueError, "grid must be"),
        ({"grid": 2**31}, ValueError, "grid must be"),
        ({"grid": (1, 65536)}, ValueError, "grid.y must be"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "one to three dimensions"),
        ({"grid": 1.0}, TypeError, "integer"),
        ({"grid": None}, TypeError, "needs grid= and block="),
        ({"block": 1025}, ValueError, "block must be"),
        ({"block": (64, 64)}, ValueError, "threads in a block"),
        ({"shared_bytes": 1 << 20}, ValueError, "shared_bytes"),
        ({"grid": 3, "cluster": 2}, ValueError, "does not divide"),
        ({"grid": (8, 4), "cluster": (8, 4)}, cf.LaunchError, "at most 16 blocks.*has 32"),
        ({"grid": 1 << 20, "cooperative": True}, cf.LaunchError, "resident at once"),
    ],
)
def test_bad_geometry(stream, geometry, error, words):
    assert result_of(stream, kit.kernel("add"), 1) == 1
    with pytest.raises(error, match=words):
        result_of(stream, kit.kernel("add"), 1, **geometry)
    assert result_of(stream, kit.kernel("add"), 1, grid=np.array([2, 3]), block=[4, 1, 5]) == 120


def test_structs_and_vectors_by_value(stream):
    source = """
    struct Config { char tag; double scale; int offsets[2]; };
    __global__ void f(double* out, char pad, Config c, const Config* more, float2 v) {
        *out = pad + c.tag + c.scale * c.offsets[1] + more[1].scale + v.y;
    }"""
    fields = [("tag", "i1"), ("scale", "f8"), ("offsets", "i4", 2)]
    records = np.array([(1, 0.5, (0, 40)), (0, 300, (0, 0))], np.dtype(fields, align=True))
    kernel, more = cf.Kernel(source, "f"), cf.DeviceMemory.from_numpy(records)
    assert result_of(stream, kernel, 2, records[0], more, (0, 4000), dtype="f8") == 4323
    with pytest.raises(TypeError, match="align=True"):
        result_of(stream, kernel, 2, records.astype(fields)[0], more, (0, 0), dtype="f8")


def test_reference_parameters_take_memory(stream, graph):
    source = """
    struct Pair { int a, b; };
    __global__ void f(int& out, char pad, const Pair& pair, const int (&table)[2][2],
                      int (&row)[3], int*& cursor, const int* const& source, const Pair&) {
        out = pad + pair.b + table[1][0] + *source;
        row[2] = 9;
        cursor = row + 1;
    }"""
    kernel, row = cf.Kernel(source, "f"), ints(0, 0, 0)
    assert kernel.signature == (
        *("int*", "char", "const Pair*", "const int*", "int*", "void**", "const void**"),
        "const Pair*",
    )
    pair = cf.DeviceMemory.from_numpy(np.array([(0, 20)], "i4,i4"))
    value = ints(4000)
    cursor, pointer = (cf.DeviceMemory.from_numpy(np.array([value.handle], "u8")) for _ in range(2))
    args = 1, pair, ints(0, 0, 300, 0), row, cursor, pointer, pair
    assert result_of(stream, kernel, *args) == 4321
    assert (read(row), read(cursor)) == ([0, 0, 9], row.handle + 4)
    graph.add_kernel(kernel, out := ints(0), *args, **ONE)
    kit.run(graph, stream)
    assert read(out) == 4321


def test_reference_parameters_reject_values_and_read_only_memory(stream):
    kernel = cf.Kernel("__global__ void f(double& y, const double& x) { y = x; }", "f")
    read_only = np.asarray(cf.PinnedMemory.from_numpy(np.full(1, 2.5)))
    read_only.flags.writeable = False
    assert result_of(stream, kernel, read_only, dtype="f8") == 2.5
    with pytest.raises(TypeError, match=r"Argument 1 .*expected memory"):
        result_of(stream, kernel, 2.5, dtype="f8")
    with pytest.raises(TypeError, match=r"Argument 1 .*int32"):
        result_of(stream, kernel, ints(1, 2), dtype="f8")
    with pytest.raises(ValueError, match=r"Argument 0 .*read-only"):
        stream.launch(kernel, read_only, read_only, **ONE)


def test_rvalue_reference_parameter_does_not_compile():
    with pytest.raises(cf.CompileError, match="rvalue reference"):
        cf.Kernel("__global__ void f(int&& x) { x = 1; }", "f")


def test_a_bound_kernel_holds_its_arguments(stream, graph):
    x, kernel = ints(0), cf.Kernel(kit.SOURCE, "add")
    with x[:] as view, kernel:
        bound = kernel.bind(view, 2, grid=2, block=2)
    stream.launch(bound)
    graph.add_kernel(bound)
    kit.run(graph, stream)
    assert read(x) == 16
    with pytest.raises(TypeError, match="takes no more arguments"):
        stream.launch(bound, grid=1)


@pytest.mark.parametrize("shared_bytes", [256, 100 << 10])
def test_dynamic_shared_memory(stream, shared_bytes):
    source = """__global__ void reverse(int* out, int last) {
        extern __shared__ int tile[];
        tile[last - threadIdx.x] = threadIdx.x;
        __syncthreads();
        out[threadIdx.x] = tile[last - (blockDim.x - 1 - threadIdx.x)];
    }"""
    kernel, last = cf.Kernel(source, "reverse"), shared_bytes // 4 - 1
    found = result_of(stream, kernel, last, size=64, block=64, shared_bytes=shared_bytes)
    assert found == list(range(63, -1, -1))


def test_plain_cooperative_and_cluster_launches_share_a_stream(stream):
    for extra in {}, {"cooperative": True}, {"cluster": 2}, {}:
        assert result_of(stream, kit.kernel("add"), 1, grid=4, block=2, **extra) == 8


@pytest.mark.gpu
def test_a_cooperative_launch_has_a_grid_barrier(stream):
    source = """#include <cooperative_groups.h>
    __global__ void count(int* out) {
        atomicAdd(out, 1);
        cooperative_groups::this_grid().sync();
        if (blockIdx.x == 0) out[1] = *(volatile int*)out;
    }"""
    kernel = cf.Kernel(source, "count")
    assert result_of(stream, kernel, size=2, grid=64, cooperative=True) == [64, 64]


@pytest.mark.gpu
def test_a_cluster_launch_has_clusters(stream, graph):
    source = """__global__ void ATTRIBUTE size(int* out) {
        asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(*out));
    }"""
    free = cf.Kernel(source, "size", options=["-DATTRIBUTE="])
    fixed = cf.Kernel(source, "size", options=["-DATTRIBUTE=__cluster_dims__(2)"])
    launches = (free, 4), (fixed, None), (free, 2), (free, None)
    assert [result_of(stream, k, grid=8, cluster=c) for k, c in launches] == [4, 2, 2, 1]
    graph.add_kernel(free, out := ints(0), grid=8, block=1).cluster = 8
    kit.run(graph, stream)
    assert read(out) == 8


def test_non_portable_cluster_runs_in_stream_capture_and_graph(stream):
    kernel, x = cf.Kernel(kit.SOURCE, "add"), ints(0)
    with stream.capture() as capture:
        stream.launch(kernel, x, 1, grid=16, block=1, cluster=16)
    stream.launch(kernel, x, 10, grid=(4, 4), block=1, cluster=(4, 4))
    capture.graph.add_kernel(kit.kernel("add"), x, 100, grid=16, block=1).cluster = 16
    kit.run(capture.graph, stream)
    assert read(x) == 16 * 111


def test_cluster_that_the_device_rejects_leaves_graph_unchanged(stream, graph, monkeypatch):
    def cudaGraphKernelNodeSetAttribute(*args):
        return (rt.cudaError_t.cudaErrorInvalidClusterSize,)

    kernel, x = cf.Kernel(kit.SOURCE, "add"), ints(0)
    node = graph.add_kernel(kernel, x, 1, grid=16, block=1, cluster=2)
    with monkeypatch.context() as patch:
        patch.setattr(rt, "cudaGraphKernelNodeSetAttribute", cudaGraphKernelNodeSetAttribute)
        with pytest.raises(cf.LaunchError, match="more than 8 blocks depends on the device"):
            graph.add_kernel(kernel, x, 100, grid=16, block=1, cluster=16)
        with pytest.raises(cf.LaunchError, match="more than 8 blocks depends on the device"):
            node.cluster = 16
    kit.run(graph, stream)
    assert (read(x), node.cluster) == (16, (2, 1, 1))


@pytest.mark.gpu
def test_non_portable_cluster_has_16_blocks(stream):
    source = """__global__ void ATTRIBUTE size(int* out) {
        asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(*out));
    }"""
    for attribute, cluster in ("", 16), ("__cluster_dims__(16)", None):
        kernel = cf.Kernel(source, "size", options=[f"-DATTRIBUTE={attribute}"])
        assert result_of(stream, kernel, grid=32, cluster=cluster) == 16


@pytest.mark.gpu
@pytest.mark.skipif(not header_directories(), reason="needs the CUDA headers")
def test_half_precision(stream):
    source = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n" + STORE
    assert result_of(stream, cf.Kernel(source, "store<__half>"), 1.5, dtype="f2") == 1.5
    brain = cf.Kernel(source, "store<__nv_bfloat16>")
    assert result_of(stream, brain, 1.0, dtype=ml_dtypes.bfloat16) == 1.0


def test_sources_as_people_have_them(stream, tmp_path):
    (tmp_path / "value.h").write_text("#define VALUE 7\n")
    (path := tmp_path / "my kernel.cu").write_bytes(
        b'\xef\xbb\xbf// caf\xe9\r\n#include "value.h"\r\n' + SEVEN.replace("7", "VALUE").encode()
    )
    for source in SEVEN, SEVEN.encode(), "\ufeff" + SEVEN.replace("\n", "\r\n"), path:
        assert result_of(stream, cf.Kernel(source, "seven")) == 7


def test_compile_options(stream):
    source = SEVEN.replace("7", "VALUE")
    assert result_of(stream, cf.Kernel(source, "seven", options=["-DVALUE=9"])) == 9
    with pytest.raises(cf.CompileError, match="no-such-option"):
        cf.Kernel(SEVEN, "seven", options=["--no-such-option"])


def test_compile_errors():
    with pytest.raises(cf.CompileError, match="oops") as caught:
        cf.Kernel(SEVEN.replace("7", "oops"), "seven")
    assert "kernel.cu(2)" in caught.value.log or "kernel.cu:2:" in caught.value.log
    with pytest.raises(cf.CompileError, match="no such __global__ function"):
        cf.Kernel(SEVEN, "eight")
    with pytest.raises(ValueError, match="not a kernel's name"):
        cf.Kernel(SEVEN, "seven); int x = (1")


@pytest.mark.gpu
def test_binaries(stream, tmp_path):
    assert result_of(stream, cf.Kernel.from_binary(PTX, "put", "int* out, int value"), 5) == 5
    cubin = compile_kernel(kit.SOURCE, "add", (), "sm_{}{}".format(*cf.Device().capability)).image
    (path := tmp_path / "add.cubin").write_bytes(cubin)
    for binary in cubin, bytearray(cubin), path:
        assert result_of(stream, cf.Kernel.from_binary(binary, "add", ["int*", np.int32]), 4) == 4
    with pytest.raises(cf.BinaryError, match="truncated"):
        cf.Kernel.from_binary(cubin[:-100], "add", "int*, int")
    with pytest.raises(ValueError, match=r"the kernel's have \[8, 4\]"):
        cf.Kernel.from_binary(cubin, "add", "int*")
    with pytest.raises(cf.BinaryError):
        cf.Kernel.from_binary(PTX.replace("ret;", "nonsense;"), "put", "int*, int")


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((b"garbage", "put", ""), cf.BinaryError, "neither a cubin nor PTX"),
        ((b"\x7fELF", "put", ""), cf.BinaryError, "truncated"),
        ((PTX, "get", ""), cf.BinaryError, "Its kernels: put"),
        ((PTX, "put", "int*, double"), ValueError, r"the kernel's have \[8, 4\]"),
        ((PTX, "put", "int*, Thing"), ValueError, "Unknown type"),
    ],
)
def test_a_bad_binary_never_reaches_cuda(args, error, words):
    with pytest.raises(error, match=words):
        cf.Kernel.from_binary(*args)
