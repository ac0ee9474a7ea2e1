"""Stream objects that lack `__cuda_stream__`: `torch.Stream` and Numba's."""

import types

import pytest

import cudaflow as cf
import kit
from kit import digit, ints, read


class FakeTorchStream:
    """The attributes of a `torch.Stream` for CUDA."""

    device_type, wait_event = 1, None

    def __init__(self, stream):
        self._stream, self.device_index = stream, stream.device.index
        self.device = types.SimpleNamespace(type="cuda")

    @property
    def native_handle(self):
        return self._stream.handle


class FakeNumbaStream:
    """The attributes of a stream of Numba's built-in CUDA target."""

    auto_synchronize = None

    def __init__(self, stream):
        self._stream = stream

    def __int__(self):
        return self._stream.handle


def check_stream_is_accepted(foreign_stream, expected_handle, stream):
    x = ints(0)
    executable = kit.chain(x, 1).instantiate()
    wrapped = cf.Stream.wrap(foreign_stream)
    assert wrapped.handle == expected_handle
    executable.launch(foreign_stream)
    wrapped.launch(digit(x, 2))
    stream.wait(foreign_stream)
    stream.launch(digit(x, 3))
    stream.synchronize()
    cf.Event().record(foreign_stream).synchronize()
    assert read(x) == 123


@pytest.mark.parametrize("stream_type", [FakeTorchStream, FakeNumbaStream])
def test_stream_without_protocol_is_accepted(stream, other, stream_type):
    check_stream_is_accepted(stream_type(other), other.handle, stream)


@pytest.mark.gpu
def test_generic_torch_stream_is_accepted(stream):
    torch = pytest.importorskip("torch")
    torch.cuda.init()
    generic_stream = torch.Stream("cuda")
    with generic_stream:
        expected_handle = torch.cuda.current_stream().cuda_stream
    check_stream_is_accepted(generic_stream, expected_handle, stream)
    default_stream = torch.accelerator.current_stream()
    check_stream_is_accepted(default_stream, cf.Stream.legacy().handle, stream)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")  # Importing Numba may warn about its environment.
def test_numba_stream_is_accepted(stream):
    numba_stream = pytest.importorskip("numba.cuda").stream()
    check_stream_is_accepted(numba_stream, int(numba_stream), stream)


def test_torch_cpu_stream_is_rejected(stream):
    cpu_stream = pytest.importorskip("torch").Stream("cpu")
    for use_stream in cf.Stream.wrap, stream.wait, cf.Event().record:
        with pytest.raises(TypeError, match="must be a CUDA stream, got one for the device cpu"):
            use_stream(cpu_stream)
