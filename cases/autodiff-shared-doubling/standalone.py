"""The gradient of a kernel that stages its input in shared memory: each shared array gets a shadow of the same size."""

from shmemdoctor.cuda import Kernel

SOURCE = """
extern "C" __global__ void sum_of_squares_gradient(float* out, int items) {
    __shared__ float staged[8][THREADS], shadow[8][THREADS];
    int own = threadIdx.x, neighbour = own ^ 1, item = blockIdx.x * THREADS + own;
    for (int row = 0; row < 8; row++) staged[row][own] = item % 16 + row;
    __syncthreads();
    for (int row = 0; row < 8; row++) shadow[row][neighbour] = 2 * staged[row][neighbour];
    __syncthreads();
    float gradient = 0;
    for (int row = 0; row < 8; row++) gradient += shadow[row][own];
    if (item < items) out[item] = gradient;
}
"""
KERNEL = Kernel(SOURCE, "sum_of_squares_gradient", items=2048, threads=1024)


def reference() -> list[float]:
    return [sum(2 * (item % 16 + row) for row in range(8)) for item in range(KERNEL.items)]


def run() -> list[float]:
    return KERNEL.launch()


if __name__ == "__main__":
    run()
