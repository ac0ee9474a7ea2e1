"""What a user's type checker sees. `nox -s types` checks it against the installed package."""

from typing import assert_type

import cudaflow as cf

stream, memory = cf.Stream(), cf.PinnedMemory(4, "f4")
assert_type(memory[1:], cf.PinnedMemory)
assert_type(memory.handle, int)
assert_type(stream.record(), cf.Event)
assert_type(stream.device.capability, tuple[int, int])
with stream.capture() as capture, stream.fork(2) as (a, b), a.while_(memory) as body:
    assert_type(body, cf.Stream)
node = capture.graph.add_kernel(cf.Kernel("", "k"), grid=1, block=1)
assert_type(node, cf.KernelNode)
assert_type(node.params, cf.KernelParams)
assert_type(capture.graph.add_alloc(1).memory, cf.DeviceMemory)
assert_type(cf.parallelize(capture.graph).instantiate()["label"].enabled, bool)
assert_type(cf.find_races(capture.graph)[0].first, cf.Node)
assert_type(cf.profile(capture.graph).total_us, float)
stream.fill("memory", 0)  # type: ignore[arg-type]
assert_type(capture.graph.clone()[node], cf.KernelNode)
assert_type(capture.graph["label"], cf.Node)
assert_type(node.args[0], object)
assert_type(cf.PinnedMemory.from_numpy([1], write_combined=True), cf.PinnedMemory)
cf.DeviceMemory.from_numpy([1], write_combined=True)  # type: ignore[arg-type]
kinds: list[type[cf.Memory]] = [cf.DeviceMemory, cf.ManagedMemory]
assert_type(kinds[0].from_numpy([1], device=0), cf.Memory)
node.update(grid=2)
node.update(gird=2)  # type: ignore[call-arg]
cf.Strem()  # type: ignore[attr-defined]
