import importlib
import importlib.util

import pytest

pytest.register_assert_rewrite("scenarios")
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def torch_device(request, monkeypatch):
    """The device of a back end. On the CPU, optimizers may be capturable too."""
    if request.param == "cpu":
        for name in "adam", "rmsprop":
            module = importlib.import_module(f"torch.optim.{name}")
            monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"])
        # As on a GPU, where libraries avoid synchronizing during a capture.
        is_capturing = importlib.import_module("torch")._C._len_torch_dispatch_stack
        monkeypatch.setattr("torch.cuda.is_current_stream_capturing", is_capturing)
    return request.param


@pytest.fixture
def graphed(torch_device):
    from cpu_backend import CpuGraphed

    from cudaflow.torch import Graphed

    return CpuGraphed if torch_device == "cpu" else Graphed
