"""Add up a stream of batches, uploading each while the one before it is being processed."""

import numpy as np

import cudaflow as cf

SIZE = 1 << 14
SOURCE = """__global__ void accumulate(double* total, const float* batch, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) total[i] += batch[i];
}"""


def add_up(batches):
    accumulate, total = cf.Kernel(SOURCE, "accumulate"), cf.DeviceMemory.from_numpy(np.zeros(SIZE))
    uploads, compute = cf.Stream(), cf.Stream()
    buffers = [(cf.PinnedMemory(SIZE, "f4"), cf.DeviceMemory(SIZE, "f4"), cf.Event()) for _ in "ab"]
    for index, batch in enumerate(batches):
        staging, on_device, processed = buffers[index % 2]
        np.asarray(staging)[:] = batch  # Waits for the last upload from this buffer, and no more.
        uploads.wait(processed)
        uploads.copy(on_device, staging)
        compute.wait(uploads)
        compute.launch(accumulate, total, on_device, SIZE, grid=SIZE // 256, block=256)
        compute.record(processed)
    return total.to_numpy()


if __name__ == "__main__":
    batches = np.random.default_rng(0).random((20, SIZE), "f4")
    assert np.allclose(add_up(batches), batches.sum(0, "f8"))
    print(f"Added up {len(batches)} batches.")
