"""Which storages a capture retains. The CPU stands for the device, so that CI runs this too."""

import contextlib

import pytest

torch = pytest.importorskip("torch")

from cudaflow.interop.pytorch.storages import StorageSet  # noqa: E402
from cudaflow.interop.pytorch.tracking import OperandSet, track_operators  # noqa: E402

import cudaflow as cf  # noqa: E402  # isort: skip


class CpuCapture:
    device_type = "cpu"

    def __init__(self, is_private=lambda address: False):
        self.operands, self.blas_count = OperandSet(is_private), 0

    def admit(self, device, work):
        return True

    def add_host_result(self, tensor):
        self.operands.add([tensor])

    def prepare_operator(self, traits, is_transfer):
        self.blas_count += traits.uses_blas
        return contextlib.nullcontext()

    def take_addresses(self):
        return {address for _, address, _ in self.operands.take_keys()}


def get_addresses(*tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_inputs_and_parameters_are_retained_but_not_temporaries(grad_mode):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout().eval(), torch.nn.GELU())
    x, out, capture = torch.ones(3, 4), torch.zeros(2, 4), CpuCapture()
    with grad_mode():
        expected = model(x[1:]) + 1
        with track_operators(capture):
            actual = model(torch.nn.functional.dropout(x, training=False)[1:]) + 1
            torch.neg(actual.detach(), out=out)
    assert torch.equal(actual, expected)
    assert capture.take_addresses() == get_addresses(x, out, *model.parameters())
    assert capture.blas_count == 1


def test_backward_pass_retains_saved_tensors_and_gradients():
    weight, x, capture = torch.ones(4, requires_grad=True), torch.full((4,), 3.0), CpuCapture()
    weight.grad, loss = torch.ones(4), (weight * x).sum()
    with track_operators(capture):
        loss.backward()
    assert weight.grad.tolist() == [4] * 4
    assert capture.take_addresses() >= get_addresses(x, weight.grad)


def test_tensor_hidden_in_custom_operator_is_retained():
    @torch.library.custom_op("cudaflow_tests::project", mutates_args=())
    def project(x: torch.Tensor) -> torch.Tensor:
        return x @ matrix

    x, matrix, capture = torch.ones(2, 2), torch.full((2, 2), 3.0), CpuCapture()
    with track_operators(capture):
        result = project(x) + 1
    assert result.tolist() == [[7, 7]] * 2
    assert capture.take_addresses() == get_addresses(x, matrix)
    assert capture.blas_count == 1


@pytest.mark.filterwarnings("ignore:Sparse")
def test_parts_of_sparse_and_wrapper_tensors_are_retained():
    from torch.testing._internal.two_tensor import TwoTensor

    coo, csr, x = torch.eye(2).to_sparse_coo(), torch.eye(2).to_sparse_csr(), torch.ones(2, 2)
    wrapper, capture = TwoTensor(torch.ones(2), torch.ones(2)), CpuCapture()
    with track_operators(capture):
        results = coo @ x, csr @ x, (wrapper * 2).b
    assert [result.sum() for result in results] == [4, 4, 4]
    parts = coo.indices(), coo.values(), csr.crow_indices(), csr.col_indices(), csr.values()
    assert capture.take_addresses() >= get_addresses(x, *parts, wrapper.a, wrapper.b)


def differentiate_twice(x):
    (gradient,) = torch.autograd.grad(
        (y := x.clone().requires_grad_()).abs().sum(), y, None, True, True
    )
    return torch.autograd.grad((gradient * y).sum(), y)[0]


def project_jagged(x):
    rows = torch.nested.nested_tensor([x[:1], x], layout=torch.jagged)
    return torch.nn.functional.linear(rows, x).values()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "function",
    [
        differentiate_twice,
        project_jagged,
        torch.func.hessian(lambda x: x.sin().sum()),
        torch.inference_mode()(lambda x: torch.multiply(x, 2)),
    ],
)
def test_unusual_operators_give_eager_results(function):
    x, capture = torch.rand(2, 2), CpuCapture()
    expected = function(x)
    with track_operators(capture):
        assert torch.equal(function(x), expected)
    assert capture.take_addresses() >= get_addresses(x)


def test_data_ptr_retains_its_tensor_only_inside_the_block():
    inside, outside, capture = torch.ones(1), torch.ones(1), CpuCapture()
    with track_operators(capture):
        address = inside.data_ptr()
    outside.data_ptr()
    assert capture.take_addresses() == {address}
    assert "data_ptr" not in vars(torch.Tensor)


def test_temporaries_allocated_without_an_operator_do_not_accumulate():
    older = [torch.ones(1 << 16)]
    (older_address,) = get_addresses(*older)
    capture, sizes = CpuCapture(lambda address: address != older_address), range(1, 21)
    temporaries = [torch.ones(size << 16) for size in sizes]
    with track_operators(capture):
        older.pop().data_ptr()
        while temporaries:
            last_address = temporaries.pop().data_ptr()
    assert capture.take_addresses() == {older_address, last_address}


def test_compiled_function_stays_compiled():
    def backend(module, inputs):
        return lambda *args: calls.append(True) or module(*args)

    calls, x, capture = [], torch.ones(2), CpuCapture()
    function = torch.compile(lambda x: x * 2 + 1, backend=backend)
    function(x)
    with torch.compiler.set_stance("fail_on_recompile"), track_operators(capture):
        result = function(x)
    assert (result.tolist(), len(calls)) == ([3, 3], 2)
    assert capture.take_addresses() == get_addresses(x)


def test_blocks_can_end_out_of_order():
    first, second, x = CpuCapture(), CpuCapture(), torch.ones(1)
    blocks = [track_operators(first), track_operators(second)]
    for block in blocks:
        block.__enter__()
    blocks[0].__exit__(None, None, None)
    x.add_(1)
    blocks[1].__exit__(None, None, None)
    assert (first.take_addresses(), second.take_addresses()) == (set(), get_addresses(x))
    assert torch._C._len_torch_dispatch_stack() == 0


def test_resized_storage_rejects_a_launch():
    x, capture = torch.ones(4), CpuCapture()
    with track_operators(capture):
        x.add_(1)
    storages = StorageSet(capture.operands.take_keys(), 0)
    x.resize_(400)
    with pytest.raises(cf.ClosedError, match="resized"):
        storages.prepare()
