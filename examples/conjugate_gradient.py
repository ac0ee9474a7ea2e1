"""Solve A x = b by conjugate gradients. The GPU decides when it has converged."""

import numpy as np

import cudaflow as cf

SOURCE = """
#define EACH(i) if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n)

// q = A p, for the matrix with 2.5 on its diagonal and -1 beside it.
__global__ void multiply(double* q, const double* p, int n) {
    EACH(i) q[i] = 2.5 * p[i] - (i > 0 ? p[i - 1] : 0) - (i < n - 1 ? p[i + 1] : 0);
}
__global__ void dot(double* sum, const double* a, const double* b, int n) {
    EACH(i) atomicAdd(sum, a[i] * b[i]);
}
__global__ void step(double* y, const double* x, double sign, const double* top,
                     const double* bottom, int n) {
    EACH(i) y[i] += sign * *top / *bottom * x[i];
}
__global__ void turn(double* p, const double* r, const double* top, const double* bottom, int n) {
    EACH(i) p[i] = r[i] + *top / *bottom * p[i];
}
__global__ void judge(int* going, int* rounds, const double* residual, double goal, int limit) {
    *going = *residual > goal * goal && *rounds < limit;
    *rounds += *going;
}
"""


def solve(b, tolerance=1e-10, limit=1000):
    b = np.asarray(b, "f8")
    n = len(b)
    multiply, dot, step, turn, judge = (
        cf.Kernel(SOURCE, name) for name in ("multiply", "dot", "step", "turn", "judge")
    )
    blocks = -(-n // 256)
    x, r, p, q = (cf.DeviceMemory.from_numpy(start) for start in (0 * b, b, b, 0 * b))
    rr, next_rr, pq = (cf.DeviceMemory(1, "f8") for _ in range(3))
    going, rounds = cf.DeviceMemory(1, "i4"), cf.DeviceMemory(1, "i4")

    def inner(stream, result, left, right):
        stream.fill(result, 0)
        stream.launch(dot, result, left, right, n, grid=blocks, block=256)

    stream = cf.Stream()
    with stream.capture() as capture:
        stream.fill(rounds, 0)
        inner(stream, rr, r, r)
        stream.launch(judge, going, rounds, rr, tolerance, limit, grid=1, block=1)
        with stream.while_(going) as loop:
            loop.launch(multiply, q, p, n, grid=blocks, block=256)
            inner(loop, pq, p, q)
            loop.launch(step, x, p, 1, rr, pq, n, grid=blocks, block=256)
            loop.launch(step, r, q, -1, rr, pq, n, grid=blocks, block=256)
            inner(loop, next_rr, r, r)
            loop.launch(turn, p, r, next_rr, rr, n, grid=blocks, block=256)
            loop.copy(rr, next_rr)
            loop.launch(judge, going, rounds, rr, tolerance, limit, grid=1, block=1)

    cf.parallelize(capture.graph).instantiate().launch(stream)
    if not rr.to_numpy().item() <= tolerance**2:  # Also if it is NaN.
        raise ArithmeticError(f"No convergence after {rounds.to_numpy().item()} rounds")
    return x.to_numpy(), rounds.to_numpy().item()


if __name__ == "__main__":
    b = np.random.default_rng(0).normal(size=1000)
    x, rounds = solve(b)
    assert np.allclose(np.convolve(x, [-1, 2.5, -1], "same"), b, atol=1e-9)
    print(f"Converged in {rounds} rounds, with one launch.")
