"""A table in dynamic shared memory that is one float larger than the 48 KiB that a launch gets without asking."""

from shmemdoctor.cuda import Kernel

SOURCE = """
extern "C" __global__ void look_up(float* out, int items) {
    extern __shared__ float table[];
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    int entries = bytes / sizeof(float), item = blockIdx.x * blockDim.x + threadIdx.x;
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) table[entry] = entry;
    __syncthreads();
    if (item < items) out[item] = table[entries - 1 - item];
}
"""
KERNEL = Kernel(SOURCE, "look_up", items=256, threads=256, dynamic_shared=49156)


def reference() -> list[float]:
    return [KERNEL.dynamic_shared // 4 - 1 - item for item in range(KERNEL.items)]


def run() -> list[float]:
    return KERNEL.launch()


if __name__ == "__main__":
    run()
