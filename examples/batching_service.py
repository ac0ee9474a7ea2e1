"""An asyncio service that gathers the waiting requests into one graph launch."""

import asyncio

import numpy as np

import cudaflow as cf

WIDTH, MOST_ROWS = 64, 32
SOURCE = """__global__ void norms(float* out, const float* rows, int width) {
    float sum = 0;
    for (int i = 0; i < width; i++) sum += powf(rows[blockIdx.x * width + i], 2);
    out[blockIdx.x] = sqrtf(sum);
}"""


class Service:
    def __init__(self):
        self._queue, self._stream, self.launches = asyncio.Queue(), cf.Stream(), 0
        self._unanswered = set()
        requests, answers = (
            cf.PinnedMemory((MOST_ROWS, WIDTH), "f4"),
            cf.PinnedMemory(MOST_ROWS, "f4"),
        )
        self._requests, self._answers = np.asarray(requests), np.asarray(answers)
        rows, out = cf.DeviceMemory(requests.shape, "f4"), cf.DeviceMemory(MOST_ROWS, "f4")
        norms, stream = cf.Kernel(SOURCE, "norms"), self._stream
        with stream.capture() as capture:
            stream.copy(rows, requests)
            stream.launch(norms, out, rows, WIDTH, grid=MOST_ROWS, block=1, label="norms")
            stream.copy(answers, out)
        self._step = capture.graph.instantiate()

    async def ask(self, row):
        row = np.array(row, "f4")  # Here, so that a bad request fails alone.
        if row.shape != (WIDTH,):
            raise ValueError(f"A request is {WIDTH} numbers, not an array of shape {row.shape}")
        answer = asyncio.get_running_loop().create_future()
        self._unanswered.add(answer)
        answer.add_done_callback(self._unanswered.discard)
        self._queue.put_nowait((row, answer))
        return await answer

    async def serve(self):
        try:
            while True:
                batch = [await self._queue.get()]
                while len(batch) < MOST_ROWS and not self._queue.empty():
                    batch.append(self._queue.get_nowait())
                await self._answer(*zip(*batch, strict=True))
        finally:
            for answer in self._unanswered:
                answer.cancel()

    async def _answer(self, rows, answers):
        await self._stream  # A cancelled launch may still be reading the requests.
        self._requests[: len(rows)] = rows
        self._step["norms"].update(grid=len(rows))
        self._step.launch(self._stream)
        self.launches += 1
        await self._stream  # New requests pile up meanwhile.
        for answer, value in zip(answers, self._answers.tolist(), strict=False):
            if not answer.cancelled():
                answer.set_result(value)


async def main():
    service, rows = Service(), np.random.default_rng(0).random((100, WIDTH), "f4")
    serving = asyncio.create_task(service.serve())
    answers = await asyncio.gather(*map(service.ask, rows))
    serving.cancel()
    assert np.allclose(answers, np.linalg.norm(rows, axis=1))
    print(f"Answered {len(rows)} requests with {service.launches} launches.")


if __name__ == "__main__":
    asyncio.run(main())
