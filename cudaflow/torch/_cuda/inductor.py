"""Sending the Triton kernels of `torch.compile` through the tracer. They bypass the dispatcher."""

from __future__ import annotations

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._tracer import Tracer


class SerialWarning(UserWarning):
    """The compiled kernels could not be seen, so they run one after another."""


def compile_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    # Inductor's reuse of a buffer would order kernels that have nothing to do with each other.
    inner = torch.compile(fn, dynamic=False, options={"allow_buffer_reuse": False})

    def run(*args: Any, **kwargs: Any) -> Any:
        # Each signature is compiled, and by default the ninth would run eagerly.
        with torch._dynamo.config.patch(recompile_limit=256):
            return inner(*args, **kwargs)

    return run


def _find_launcher() -> Any:
    try:
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        return (
            CachingAutotuner
            if "stream" in inspect.signature(CachingAutotuner.run).parameters
            else None
        )
    except (ImportError, AttributeError):
        return None


@contextlib.contextmanager
def intercept_kernels(tracer: Tracer) -> Iterator[None]:
    launcher, thread, seen = _find_launcher(), threading.get_ident(), []
    original = launcher and launcher.run

    def run(kernel: Any, *args: Any, stream: int, **kwargs: Any) -> Any:
        name = getattr(kernel, "inductor_meta", {}).get("kernel_name", "")
        is_generated = name.startswith("triton_") and not getattr(kernel, "custom_kernel", False)
        names = getattr(getattr(kernel, "fn", None), "arg_names", None)
        if threading.get_ident() != thread or not is_generated or names is None:
            return original(kernel, *args, stream=stream, **kwargs)
        seen.append(name)
        pairs = zip(args, names, strict=False)
        used = [(a, not n.startswith("in_ptr")) for a, n in pairs if isinstance(a, torch.Tensor)]
        # Whole storages: a kernel's indices need not stay within the view that it is given.
        return tracer.run_step(
            lambda own: original(kernel, *args, stream=own or stream, **kwargs), used, whole=True
        )

    with contextlib.ExitStack() as stack:
        if launcher:
            launcher.run = run
            stack.callback(setattr, launcher, "run", original)
        yield
    tracer.order_untraced_work()
    if tracer.has_opaque_work and not seen:
        message = (
            f"PyTorch {torch.__version__} launches compiled kernels in a way that is not known"
        )
        warnings.warn(f"{message} to cudaflow, so they stay serial.", SerialWarning, stacklevel=2)
