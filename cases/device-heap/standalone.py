"""Every thread keeps a tape of its forward pass on the device's heap, and does not check what malloc returns."""

from shmemdoctor.cuda import Kernel

SOURCE = """
extern "C" __global__ void record_tape(float* out, int items) {
    const int steps = 32768;
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    volatile float* tape = (float*)malloc(steps * sizeof(float));
    for (int step = 0; step < steps; step += 1024) tape[step] = item + step;
    __syncthreads();
    if (item < items) out[item] = tape[0] + tape[1024];
    free((void*)tape);
}
"""
KERNEL = Kernel(SOURCE, "record_tape", items=256, threads=256)


def reference() -> list[float]:
    return [2 * item + 1024 for item in range(KERNEL.items)]


def run() -> list[float]:
    return KERNEL.launch()


if __name__ == "__main__":
    run()
