"""The streams and dependencies that operators get."""

import contextlib

import pytest
import torch
from cpu_backend import BACKEND, Tape
from programs import program

from cudaflow.operations.footprint import Span
from cudaflow.torch._operators import get_uncapturable_reason, list_operands
from cudaflow.torch._read_set import ReadSet
from cudaflow.torch._scheduler import Schedule
from cudaflow.torch._tracer import Tracer


@contextlib.contextmanager
def trace(stream_count=8):
    with Tape().capture((), None, stream_count) as tape:
        tracer = Tracer(tape, tape, stream_count, BACKEND.device, ReadSet(True), {})
        with tracer.trace(False):
            yield tape, tracer


def list_steps(fn, *tensors, **options):
    with trace(**options) as (tape, _):
        fn(*tensors)
    return [(step.stream, step.after) for step in tape.steps]


class TestScheduling:
    def test_branches_get_streams_and_chains_keep_theirs(self):
        found = list_steps(lambda x: x.sin().exp() + x.cos().exp(), torch.ones(4))
        assert found == [(0, []), (0, [0]), (1, []), (1, [2]), (1, [1, 3])]

    def test_writes_conflict_by_byte_range(self):
        def fn(x):
            x[:2].add_(1), x[2:].add_(1), x[1:3].sum(), x[0].zero_()

        assert [after for _, after in list_steps(fn, torch.ones(4))] == [[], [], [0, 1], [0]]

    @pytest.mark.parametrize(("rows", "expected"), [(256, [[], [], [0, 1]]), (257, [[], [0], [1]])])
    def test_column_slices_are_apart_up_to_a_number_of_rows(self, rows, expected):
        def fn(x):
            x[:, :2].add_(1), x[:, 2:].add_(1), x[1, 1:3].sum()

        assert [after for _, after in list_steps(fn, torch.ones(rows, 4))] == expected

    def test_the_longest_chain_keeps_its_stream(self):
        found = list_steps(lambda x: x.sin().exp() + x.cos(), torch.ones(4))
        assert found == [(0, []), (0, [0]), (1, []), (0, [1, 2])]

    def test_with_too_few_streams_the_oldest_is_shared(self):
        found = list_steps(lambda x: (x + 1, x + 2, x + 3), torch.ones(4), stream_count=2)
        assert found == [(0, []), (1, []), (0, [0])]

    def test_untraced_work_is_ordered_against_everything(self):
        x = torch.ones(4)
        with trace() as (tape, tracer):
            x + 1, x + 2
            tape.has_untraced_work = True
            x + 3, x + 4
        assert [step.after for step in tape.steps] == [[], [], [2], [2]]
        assert tracer.has_opaque_work

    @pytest.mark.parametrize("training", [True, False])
    def test_batch_norm_writes_its_statistics_without_saying_so(self, training):
        x, mean, variance = torch.ones(2, 3), torch.zeros(3), torch.ones(3)
        args = x, None, None, mean, variance, training, 0.1, 1e-5
        found = list_operands(torch.ops.aten.native_batch_norm.default, args, {})
        assert [writes for _, writes in found] == [False, training, training]

    def test_uncapturable_operators(self):
        aten, x = torch.ops.aten, torch.ones(4)
        assert "reads a value" in get_uncapturable_reason(
            aten._local_scalar_dense.default, (x,), {}
        )
        assert "depends on the data" in get_uncapturable_reason(aten.nonzero.default, (x,), {})
        assert "depends on the data" in get_uncapturable_reason(aten.index.Tensor, (x, [x > 0]), {})
        assert get_uncapturable_reason(aten.index.Tensor, (x, [x.long()]), {}) is None

    @pytest.mark.parametrize("seed", range(25))
    def test_any_legal_order_gives_eagers_result(self, seed):
        torch.manual_seed(seed)
        inputs, fresh = torch.randn(3, 8, 8), torch.randn(3, 8, 8)
        with trace(4) as (tape, _):
            outputs = program(seed)(*inputs)
        inputs.copy_(fresh)
        tape.replay()
        assert all(map(torch.equal, outputs, program(seed)(*fresh)))
        assert torch.equal(inputs, fresh)

    def test_a_block_goes_back_once_its_stream_comes_after_its_users(self, monkeypatch):
        def at(index, writes):
            return Span(index, index + 1, writes, None)

        def scenario(last):
            released.clear()
            schedule = Schedule(4, lambda block: block.dead)
            block = Block()
            first = schedule.add_step([at(0, True)])
            schedule.retain(1, block, 100, first.stream)
            schedule.finish(first, [at(9, True)], [1])
            schedule.add_step([at(0, False), at(1, True)])
            schedule.finish(schedule.add_step([at(9, False), at(2, True)]), [], [1])
            block.dead = True
            del block
            return schedule.add_step(last).after, bool(released)

        class Block:
            dead = False

            def __del__(self):
                released.append(True)

        released = []
        assert scenario([at(1, False)]) == ([1], False)
        monkeypatch.setattr("cudaflow.torch._scheduler._SPARE_BYTES", 0)
        assert scenario([at(1, False)]) == ([1, 2], True)
