"""The simulator takes the place of the bindings too, so it cannot tell what they would refuse.

With no GPU, a real function still converts and checks its arguments, and then does nothing.
"""

import functools
import runpy

from cudaflow.runtime import bindings, rt


def _after(real, model):
    @functools.wraps(model)
    def both(*args):
        real(*args)
        return model(*args)

    return both


def call_the_real_bindings_first():
    for name, real in vars(runpy.run_path(bindings.__file__)["rt"]).items():
        model = getattr(rt, name, None)
        if name.startswith("cuda") and getattr(model, "__module__", "").endswith("simulator.api"):
            setattr(rt, name, _after(real, model))
