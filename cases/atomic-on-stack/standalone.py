"""A helper that accumulates with an atomic, as generated gradients do, is handed a thread's own variable."""

from shmemdoctor.cuda import Kernel

SOURCE = """
__device__ __noinline__ void accumulate(float* total, float value) { atomicAdd(total, value); }

extern "C" __global__ void local_gradient(float* out, int items) {
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    float total = 0;
    for (int term = 1; term <= 3; term++) {
        if (PLAIN_ADDITION) total += item * term;
        else accumulate(&total, item * term);
    }
    if (item < items) accumulate(out + item, total);
}
"""
KERNEL = Kernel(SOURCE, "local_gradient", items=256, threads=128, switches={"PLAIN_ADDITION": 0})


def reference() -> list[float]:
    return [6 * item for item in range(KERNEL.items)]


def run() -> list[float]:
    return KERNEL.launch()


if __name__ == "__main__":
    run()
