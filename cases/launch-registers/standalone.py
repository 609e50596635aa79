"""A stencil that keeps its whole state in registers, launched with one thread too many for them."""

from shmemdoctor.cuda import Kernel

SOURCE = """
extern "C" __global__ void __maxnreg__(104) smooth(float* out, int items) {
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    float state[112];
    #pragma unroll
    for (int cell = 0; cell < 112; cell++) state[cell] = item % 8 + cell;
    #pragma unroll 1
    for (int sweep = 0; sweep < items / 256; sweep++) {
        #pragma unroll
        for (int cell = 0; cell < 112; cell++) state[cell] = (state[cell] + state[(cell + 1) % 112]) / 2;
    }
    float total = 0;
    #pragma unroll
    for (int cell = 0; cell < 112; cell++) total += state[cell];
    if (item < items) out[item] = total;
}
"""
KERNEL = Kernel(SOURCE, "smooth", items=1024, threads=513)


def reference() -> list[float]:
    def smoothed(start: int) -> float:
        state = [float(start + cell) for cell in range(112)]
        for cell in list(range(112)) * (KERNEL.items // 256):
            state[cell] = (state[cell] + state[(cell + 1) % 112]) / 2
        return sum(state)

    return [smoothed(item % 8) for item in range(KERNEL.items)]


def run() -> list[float]:
    return KERNEL.launch()


if __name__ == "__main__":
    run()
