"""One interface to the real PyTorch and CuPy, for the tests that run on both."""

import pytest

import cudaflow as cf
import kit


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        self.from_dlpack, self.current_stream = torch.from_dlpack, torch.cuda.current_stream
        self.from_interface = lambda memory: torch.as_tensor(kit.ByInterface(memory), device="cuda")
        self.new_stream, self.on = torch.cuda.Stream, torch.cuda.stream

    def full(self, size, value):
        return self.module.full((size,), value, dtype=self.module.int32, device="cuda")

    def capture(self, work):
        with self.module.cuda.graph(graph := self.module.cuda.CUDAGraph()):
            work()
        return graph.replay


class CuPy:
    def __init__(self):
        self.module = cupy = pytest.importorskip("cupy")
        self.from_dlpack, self.current_stream = cupy.from_dlpack, cupy.cuda.get_current_stream
        self.from_interface = lambda memory: cupy.asarray(kit.ByInterface(memory))
        self.new_stream, self.on = lambda: cupy.cuda.Stream(non_blocking=True), lambda s: s

    def full(self, size, value):
        return self.module.full(size, value, "i4")

    def capture(self, work):
        with self.new_stream() as stream:
            stream.begin_capture()
            work()
            return stream.end_capture().launch


def warmed(library):
    """Loading a kernel waits for the device, which would hide a missing order."""
    x = library.full(4, 0)
    x += 1
    x *= 2
    x[:] = x * 10 + 1
    x[:1].tolist()
    kit.kernel("add"), kit.kernel("digit"), cf.Stream().delay(0)
    return library
