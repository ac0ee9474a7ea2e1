"""What awaiting the GPU costs in latency and in CPU time, beside `asyncio.to_thread`."""

import asyncio
import statistics
import time

from cuda.bindings import runtime

import cudaflow as cf

from .timing import Timing, heading, row

ROUNDS = 500


async def latency():
    stream, event, raw = cf.Stream(), cf.Event(), cf.Event()
    handle = runtime.cudaEvent_t(raw.handle)

    async def blocking():
        stream.record(raw)
        runtime.cudaEventSynchronize(handle)

    async def in_a_thread():
        stream.record(raw)
        await asyncio.to_thread(runtime.cudaEventSynchronize, handle)

    async def the_event():
        await stream.record(event)

    async def the_stream():
        await stream

    ways = {
        "cudaEventSynchronize": blocking,
        "asyncio.to_thread": in_a_thread,
        "await event": the_event,
        "await stream": the_stream,
    }
    times = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, wait in ways.items():
            began = time.perf_counter()
            stream.delay(300e-6)
            await wait()
            times[name].append(1e6 * (time.perf_counter() - began))
    floor = statistics.median(times.pop("cudaEventSynchronize"))
    heading(f"Latency added to a 300 µs kernel, in µs (median of {ROUNDS})", *times)
    row(*(f"{statistics.median(samples) - floor:.1f}" for samples in times.values()))


async def load(waits, streams):
    queues = [cf.Stream() for _ in range(streams)]
    queues[0].delay(1)
    for queue in queues[1:]:
        queue.wait(queues[0])
    events = [queues[i % streams].record() for i in range(waits)]
    began, used = time.perf_counter(), time.process_time()
    await asyncio.gather(*events)
    return 100 * (time.process_time() - used) / (time.perf_counter() - began)


async def main():
    await latency()
    heading("Waits of one second", "waits", "streams", "% of a core")
    for waits, streams in (1, 1), (1000, 1), (1000, 10), (1000, 100):
        row(waits, streams, Timing([await load(waits, streams) for _ in range(3)]))


def run():
    asyncio.run(main())
