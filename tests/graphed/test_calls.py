"""Arguments, results, options and the cache."""

import builtins
import collections
import concurrent.futures
import copy
import dataclasses
import gc
import io
import random
import threading
import types
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import cudaflow as cf
from cudaflow.torch import EagerFallbackWarning, Graphed


@pytest.fixture(autouse=True)
def _no_grad(torch_device):
    with torch.no_grad(), torch.device(torch_device):
        yield


def get_counts(fast):
    stats = fast.get_stats()
    return stats.eager_count, stats.capture_count, stats.replay_count


@dataclasses.dataclass(frozen=True)
class Config:
    scale: object


class Packed(torch.Tensor):
    """A wrapper subclass, like a quantized weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        self = cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float, device=codes.device)
        self.codes = codes
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return operator(*tree_map_only(Packed, lambda x: x.codes / 8, args), **(kwargs or {}))


class TestArgumentsAndResults:
    def test_nesting_and_identity(self, graphed):
        def combine(pair, scale, *, extra):
            total = pair[0] * scale + pair[1]["b"] + extra
            return {"total": total, "again": total, "scale": scale, "pair": pair[1]}

        fast, results = graphed(combine), []
        for i in range(4):
            x = torch.full((2,), float(i))
            results.append(fast((x, inner := {"b": x + 1}), 10, extra=x))
        assert [r["total"].tolist() for r in results] == [[12 * i + 1] * 2 for i in range(4)]
        assert results[3]["again"] is results[3]["total"]
        assert results[3]["pair"] is inner
        assert get_counts(fast) == (1, 1, 3)

    @pytest.mark.parametrize(
        "box",
        [
            Config,
            collections.namedtuple("Config", "scale"),
            lambda scale: types.SimpleNamespace(scale=scale),
        ],
    )
    def test_equal_constants_of_other_types_differ_at_any_depth(self, graphed, box):
        mapping_type, x = getattr(builtins, "frozendict", dict), torch.ones(2, dtype=torch.bool)
        fast = graphed(lambda x, options: x * options["config"].scale)
        for scale in [1, 1.0, True, 0.0, -0.0] * 3:
            result = fast(x, mapping_type(config=box(scale)))
            assert (result.dtype, repr(result)) == ((x * scale).dtype, repr(x * scale))
        assert get_counts(fast) == (5, 5, 10)

    def test_layouts(self, graphed):
        fast = graphed(lambda x: x + 1)
        for i in range(3):
            base = torch.arange(12.0).view(3, 4) + i
            for x in base, base.t(), base[:1].expand(3, 4), base[:, ::2], base[1:], base[:0]:
                assert torch.equal(fast(x), x + 1)
        assert get_counts(fast) == (6, 6, 12)

    def test_keywords_keep_their_order(self, graphed):
        fast, x = graphed(lambda **parts: torch.cat(list(parts.values()))), torch.ones(1)
        for _ in range(3):
            assert fast(b=x, a=x * 2).tolist() == [1, 2]
            assert fast(a=x * 2, b=x).tolist() == [2, 1]

    def test_changes_in_place_happen_once_and_reach_aliases(self, graphed):
        def increment(a, b):
            counter.add_(1)
            return a.add_(1), a[1:], b * 1

        counter, fast = torch.zeros(1), graphed(increment)
        for count in range(1, 5):
            x = torch.zeros(4)
            same, view, other = fast(a := x[:3], x[2:])
            assert (x.tolist(), other.tolist(), counter.item()) == ([1, 1, 1, 0], [1, 0], count)
            assert (same is a, view.data_ptr()) == (True, x[1:].data_ptr())
        assert fast(torch.zeros(3), torch.zeros(2))[2].tolist() == [0, 0]

    def test_results_that_share_memory(self, graphed):
        fast = graphed(lambda x: (y := x * 2, y[1:]))
        for whole, part in [fast(torch.ones(3)) for _ in range(4)]:
            part.add_(1)
            assert whole.tolist() == [2, 3, 3]

    @pytest.mark.parametrize("view", [lambda z: z.mH, lambda z: z.conj().imag, torch._neg_view])
    def test_lazy_view_of_an_argument(self, graphed, view):
        fast, z = graphed(view), torch.tensor([[1 + 2j]])
        assert all(torch.equal(fast(z), view(z)) for _ in range(3))

    def test_argument_that_is_also_state(self, graphed):
        state = torch.zeros(1)
        fast = graphed(lambda x: (state.add_(1), x * 1)[1])
        with pytest.warns(EagerFallbackWarning, match="also receives as an argument"):
            assert [fast(state).item() for _ in range(4)] == [1, 2, 3, 4]

    def test_argument_that_is_compared_with_state(self, graphed):
        state = torch.ones(1)
        fast = graphed(lambda x: x * (x is state))
        assert [fast(torch.ones(1)).item() for _ in range(3)] == [0] * 3
        with pytest.warns(EagerFallbackWarning):
            assert fast(state).item() == 1

    def test_argument_whose_shape_changes(self, graphed):
        fast = graphed(lambda x: x.t_() * 1)
        with pytest.warns(EagerFallbackWarning, match="changes the layout"):
            assert all(fast(x := torch.ones(1, 2)).shape == x.shape == (2, 1) for _ in range(3))

    def test_host_scalars_and_constants(self, graphed):
        fast = graphed(lambda x, gain: x[[1, 0]] * gain + torch.tensor(1, device=x.device))
        for gain in [2.0, 3.0] * 3:
            result = fast(torch.arange(2.0), torch.tensor(gain, device="cpu"))
            assert result.tolist() == [gain + 1, 1]
        assert fast.get_stats().replay_count >= 4

    def test_wrapper_subclass(self, graphed):
        weight = Packed(torch.full((2,), 8))
        fast = graphed(lambda x, other: x * weight * other)
        for weight.codes in torch.full((2,), 16), torch.full((2,), 24):
            expected = [(weight.codes[0].item() / 8) ** 2] * 2
            assert all(fast(torch.ones(2), weight).tolist() == expected for _ in range(3))
        assert get_counts(fast) == (1, 2, 5)

    def test_borrowed_results_are_overwritten(self, graphed):
        fast = graphed(torch.neg, borrow=True)
        assert [x.item() for x in [fast(torch.tensor([i])) for i in range(3)]] == [0, -2, -2]

    def test_inference_mode(self, graphed):
        fast = graphed(torch.neg)
        with torch.inference_mode():
            x = torch.ones(1)
            assert all(fast(x).is_inference() for _ in range(3))
        assert [fast(x).item() for _ in range(3)] == [-1] * 3

    def test_exception_is_the_eager_calls(self, graphed):
        def check(x):
            x.add_(1)
            if should_fail:
                raise KeyError("expected")

        x, should_fail, fast = torch.zeros(1), False, graphed(check)
        fast(x), fast(x)
        should_fail = True
        with pytest.raises(KeyError, match="expected"):
            fast(x)
        assert x.item() == 3


class TestBuckets:
    def test_a_graph_serves_each_size_up_to_its_bucket(self, graphed):
        fast = graphed(lambda x: x.mul_(2) + 1, buckets=[8, 4])
        for rows in 3, 1, 4, 5, 8, 2, 7, 9:
            x = torch.ones(rows, 2)
            assert (fast(x).tolist(), x.tolist()) == ([[3, 3]] * rows, [[2, 2]] * rows)
        assert get_counts(fast) == (3, 2, 5)

    def test_padding_rows_are_zero(self, graphed):
        fast = graphed(lambda x: x + x.sum(), buckets=[4])
        assert [fast(torch.ones(rows))[0].item() for rows in (4, 4, 4, 1)] == [5, 5, 5, 2]

    def test_result_without_the_batch_is_not_padded(self, graphed):
        fast = graphed(torch.mean, buckets=[4])
        with pytest.warns(EagerFallbackWarning, match="ignores `buckets`.*without the batch"):
            assert [fast(torch.ones(3)).item() for _ in range(5)] == [1] * 5
        assert fast.get_stats().replay_count > 1

    def test_writes_to_state_are_not_padded(self, graphed):
        cache = torch.ones(3)
        fast = graphed(lambda slots: cache.index_fill_(0, slots, 7)[slots], buckets=[4])
        with pytest.warns(EagerFallbackWarning, match="ignores `buckets`.*outlives the call"):
            assert [fast(torch.tensor([2])).item() for _ in range(5)] == [7] * 5
        assert cache.tolist() == [1, 1, 7]


class TestOptions:
    def test_strict(self, graphed):
        fast = graphed(lambda x: x.add_(1) * random.random(), strict=True)
        fast(x := torch.zeros(1))
        for _ in range(2):
            with pytest.raises(cf.CaptureError, match=r"test_calls.py:\d+ .*Random.random"):
                fast(x)
        assert x.item() == 1

    def test_without_checks_python_values_are_constants(self, graphed):
        def scale(x):
            calls.append(time_step())
            return model(x) * len(calls)

        calls, model, time_step = [], nn.Linear(1, 1, bias=False), random.random
        fast, x = graphed(scale, check_python_state=False), torch.ones(1)
        model.weight.fill_(1)
        assert [fast(x).item() for _ in range(4)] == [1, 2, 2, 2]
        model.weight = nn.Parameter(torch.full((1, 1), 10.0))
        assert ([fast(x).item() for _ in range(2)], len(calls)) == ([30, 30], 3)

    def test_without_checks_a_failed_capture_does_not_repeat_effects(self, graphed):
        output = io.StringIO()
        fast = graphed(lambda x: (output.write("a"), x.item()), check_python_state=False)
        fast(torch.ones(1))
        with pytest.raises(cf.CaptureError, match="back to the host"):
            fast(torch.ones(1))
        assert output.getvalue() == "aa"

    @pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
    def test_compiled_code_is_guarded(self, graphed):
        def scale(x):
            outputs.append(x * config.scale)
            return outputs[-1] if config.scale < 0 else x + config.scale

        outputs, config = [], types.SimpleNamespace()
        fast = graphed(torch.compile(scale, backend="eager", dynamic=False))
        for config.scale in 2, 3:
            assert [fast(torch.ones(1)).item() for _ in range(4)] == [1 + config.scale] * 4
        assert [output.item() for output in outputs] == [2] * 4 + [3] * 4
        assert get_counts(fast) == (2, 2, 6)

    def test_invalid_options(self, graphed):
        with pytest.raises(TypeError, match="not int"):
            graphed(3)
        with pytest.raises(ValueError, match="max_graphs"):
            graphed(max_graphs=0)
        with pytest.raises(cf.CaptureError, match="no graph yet"):
            _ = graphed(torch.neg).graph


class TestWrapper:
    def test_module(self, graphed):
        model, x = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Dropout(1))), torch.ones(2)
        keys, inner = list(model.state_dict()), model[0]
        fast = model[0] = graphed(inner)
        assert isinstance(fast, Graphed)
        assert (list(model.state_dict()), fast[0], len(fast[:1])) == (keys, inner[0], 1)
        assert not any(model(x).any() for _ in range(3))
        model.eval()
        assert all(torch.equal(model(x), inner[0](x)) for _ in range(3))
        assert get_counts(fast) == (1, 2, 5)

    def test_module_keeps_its_own_names(self, graphed):
        class Network(nn.Identity):
            def clear_cache(self):
                self._cache = {}
                return "own"

        network = Network()
        network.register_buffer("graph", adjacency := torch.eye(2))
        fast = graphed(network)
        assert (fast.clear_cache(), fast.graph is adjacency) == ("own", True)
        assert fast(torch.ones(1)).item() == 1

    def test_warm_up_may_wait_for_another_threads_call(self, graphed, torch_device):
        inner, x = graphed(torch.neg), torch.ones(1, device=torch_device)
        with concurrent.futures.ThreadPoolExecutor(1) as pool, torch.enable_grad():
            outer = graphed(lambda: [pool.submit(inner, x).result(10).item() for _ in range(3)])
            assert outer() == [-1] * 3

    def test_decorated_method_has_graphs_for_each_instance(self, graphed):
        class Scaled(nn.Linear):
            @graphed(strict=True)
            def forward(self, x):
                return super().forward(x) * 2

        models, x = [Scaled(2, 2), Scaled(2, 2)], torch.ones(2)
        for model in models * 3:
            assert torch.equal(model(x), nn.Linear.forward(model, x) * 2)
        assert get_counts(models[0].forward) == (2, 2, 4)

    @pytest.mark.parametrize("wraps_forward", [False, True])
    def test_deep_copy_is_independent(self, graphed, wraps_forward):
        model, x = nn.Linear(1, 1, bias=False), torch.ones(1)
        model.weight.fill_(1)
        if wraps_forward:
            model.forward = graphed(model.forward)
        else:
            model = graphed(model)
        model(x), model(x)
        other = copy.deepcopy(model)
        other.weight.fill_(2)
        assert [each(x).item() for each in [model, other] * 3] == [1, 2] * 3

    def test_nested_function_is_guarded_by_the_outer(self, graphed):
        config = types.SimpleNamespace()
        inner = graphed(lambda x: x * config.scale)
        outer = graphed(lambda x: inner(x) + 1)
        for config.scale in 2, 3:
            assert [outer(torch.ones(1)).item() for _ in range(3)] == [config.scale + 1] * 3
        assert (get_counts(outer), get_counts(inner)) == ((1, 2, 5), (0, 0, 0))

    def test_threads(self, graphed, torch_device):
        fast = graphed(lambda x: x * 2)
        inputs = [torch.full((2,), i, device=torch_device) for i in range(100)]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert [y[0].item() for y in pool.map(fast, inputs)] == list(range(0, 200, 2))
            # Calls that overlapped the warm-up ran eagerly, and how many did is up to the threads.
            assert pool.submit(fast, inputs[1]).result()[0].item() == 2
            eager_count = fast.get_stats().eager_count
            assert [y[0].item() for y in pool.map(fast, inputs)] == list(range(0, 200, 2))
        assert get_counts(fast) == (eager_count, 1, 201 - eager_count)

    def test_state_that_another_thread_changes_during_the_capture(self, graphed, monkeypatch):
        def change_before_end(*args):
            thread = threading.Thread(target=setattr, args=(config, "scale", 3))
            thread.start(), thread.join()
            return original(*args)

        tracer_type = cf.torch._tracer.Tracer
        config, original = types.SimpleNamespace(scale=2), tracer_type.order_untraced_work
        fast = graphed(lambda x: x * config.scale)
        fast(torch.ones(1))
        with monkeypatch.context() as patch:
            patch.setattr(tracer_type, "order_untraced_work", change_before_end)
            with pytest.warns(EagerFallbackWarning, match="changed during the capture"):
                fast(torch.ones(1))
        assert [fast(torch.ones(1)).item() for _ in range(2)] == [3, 3]


class TestCache:
    def test_least_recently_used_graph_is_evicted(self, graphed):
        fast, x = graphed(torch.mul, max_graphs=2), torch.ones(1)
        for scale in [1] * 2 + [2] * 2 + [3] * 40 + [2]:
            assert fast(x, scale).item() == scale
        assert (fast.get_stats().graph_count, get_counts(fast)) == (2, (33, 3, 12))

    def test_shapes_that_do_not_recur_are_not_captured(self, graphed):
        fast, generator = graphed(torch.neg), random.Random(0)
        with pytest.warns(EagerFallbackWarning, match="do not recur") as caught:
            list(map(fast, [torch.ones(generator.randrange(2000)) for _ in range(1000)]))
        assert [warning.filename for warning in caught] == [__file__]
        assert fast.get_stats().capture_count <= 2

    def test_loop_over_float_time_steps_replays(self, graphed):
        fast = graphed(torch.mul)
        for step in list(range(50)) * 4:
            assert fast(torch.ones(1), step / 2).item() == step / 2
        assert get_counts(fast)[:2] == (51, 50)

    def test_state_that_stops_changing_replays_again(self, graphed):
        def call_with(scale):
            config.scale = scale
            return fast(torch.ones(1)).item()

        config, scales = types.SimpleNamespace(), [*range(10), *[10] * 300]
        fast = graphed(lambda x: x * config.scale)
        with pytest.warns(EagerFallbackWarning, match="`config.scale` changes"):
            assert list(map(call_with, scales)) == scales
        assert fast.get_stats().capture_count == 4
        assert fast.get_stats().replay_count > 40

    @pytest.mark.parametrize("change", ["data", "buffer", "delete"])
    def test_graphs_do_not_keep_old_tensors_alive(self, graphed, change):
        models = [nn.BatchNorm1d(2).eval()]
        fast = graphed(lambda x: models[0](x))
        fast(torch.ones(2, 2)), fast(torch.ones(2, 2))
        tensor = models[0].running_mean if change == "buffer" else models[0].weight
        reference = weakref.ref(tensor.untyped_storage())
        del tensor
        models.clear() if change == "delete" else models[0].double()
        gc.collect()
        assert (reference(), fast.get_stats().graph_count) == (None, 0)

    def test_clear_cache(self, graphed):
        fast = graphed(torch.neg)
        fast(torch.ones(1)), fast(torch.ones(1))
        assert fast.get_stats().memory_bytes > 0
        fast.clear_cache()
        stats = fast.get_stats()
        assert (stats.graph_count, stats.memory_bytes) == (0, 0)
        assert dict(stats.eager_causes) == {"warm-up": 1}

    def test_transforms_around_the_call(self, graphed):
        fast = graphed(torch.sin)
        with warnings.catch_warnings(action="ignore", category=EagerFallbackWarning):
            for x in torch.randn(3, 2, 2):
                torch.testing.assert_close(torch.vmap(fast)(x), x.sin())
        assert fast.get_stats().replay_count == 0


def test_operator_that_python_has_not_seen_yet(graphed, monkeypatch):
    monkeypatch.delitem(vars(torch.ops.aten), "squeeze_", raising=False)
    fast = graphed(lambda x: (x * 2).squeeze_(), strict=True)
    assert [fast(torch.ones(1)).item() for _ in range(3)] == [2] * 3


@pytest.mark.parametrize("torch_device", ["cpu"], indirect=True)
def test_collectives_replay(graphed, tmp_path):
    def reduce(x):
        gathered = torch.empty_like(x)
        torch.distributed.all_gather([gathered], x + 1)
        torch.distributed.all_reduce(gathered)
        return gathered * 2

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fast = graphed(reduce, strict=True)
        assert [fast(torch.full((1,), i)).item() for i in range(4)] == [2, 4, 6, 8]
    finally:
        torch.distributed.destroy_process_group()


def test_parametrized_module_is_freed(graphed):
    fast = graphed(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    fast(torch.ones(2)), fast(torch.ones(2))
    reference = weakref.ref(fast.bias)
    del fast
    gc.collect(), gc.collect()
    assert reference() is None
