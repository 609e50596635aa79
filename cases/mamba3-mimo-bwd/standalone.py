"""The backward pass of a chunked scan in TileLang, with all of a chunk and the state in shared memory."""

import tilelang
import tilelang.language as T
import torch

HEADS, LENGTH, STATE_DIM, HEAD_DIM = 4, 256, 128, 128


@tilelang.jit(out_idx=[-2, -1])
def scan_backward(heads, length, state_dim, head_dim, chunk=64, threads=128):
    keys, values = (heads, length, state_dim), (heads, length, head_dim)

    @T.prim_func
    def chunked_scan_backward(
        Q: T.Tensor(keys, "float16"),
        K: T.Tensor(keys, "float16"),
        V: T.Tensor(values, "float16"),
        DOUT: T.Tensor(values, "float16"),
        DK: T.Tensor(keys, "float32"),
        DV: T.Tensor(values, "float32"),
    ):
        with T.Kernel(heads, threads=threads) as head:
            q = T.alloc_shared((chunk, state_dim), "float16")
            k = T.alloc_shared((chunk, state_dim), "float16")
            v = T.alloc_shared((chunk, head_dim), "float16")
            dout = T.alloc_shared((chunk, head_dim), "float16")
            later = T.alloc_shared((state_dim, head_dim), "float16")
            key_scores = T.alloc_shared((chunk, chunk), "float16")
            value_scores = T.alloc_shared((chunk, chunk), "float16")
            scores = T.alloc_fragment((chunk, chunk), "float32")
            dstate = T.alloc_fragment((state_dim, head_dim), "float32")
            dk = T.alloc_fragment((chunk, state_dim), "float32")
            dv = T.alloc_fragment((chunk, head_dim), "float32")
            T.clear(dstate)
            for step in T.serial(length // chunk):
                start = length - (step + 1) * chunk
                T.copy(Q[head, start : start + chunk, :], q)
                T.copy(K[head, start : start + chunk, :], k)
                T.copy(V[head, start : start + chunk, :], v)
                T.copy(DOUT[head, start : start + chunk, :], dout)
                T.copy(dstate, later)
                T.gemm(k, q, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    key_scores[i, j] = T.if_then_else(i <= j, scores[i, j], 0)
                T.gemm(v, dout, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    value_scores[i, j] = T.if_then_else(i <= j, scores[i, j], 0)
                T.gemm(key_scores, dout, dv, clear_accum=True)
                T.gemm(value_scores, q, dk, clear_accum=True)
                T.gemm(k, later, dv)
                T.gemm(v, later, dk, transpose_B=True)
                T.gemm(q, dout, dstate, transpose_A=True)
                T.copy(dk, DK[head, start : start + chunk, :])
                T.copy(dv, DV[head, start : start + chunk, :])

    return chunked_scan_backward


def make_inputs(device: str) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    sizes = (STATE_DIM, STATE_DIM, HEAD_DIM, HEAD_DIM)
    return [(torch.randn(HEADS, LENGTH, size, generator=generator) / 8).half().to(device) for size in sizes]


def run(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    return tuple(scan_backward(HEADS, LENGTH, STATE_DIM, HEAD_DIM)(*make_inputs(device)))


def reference(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    q, k, v, dout = (tensor.float() for tensor in make_inputs(device))
    return (v @ dout.mT).triu() @ q, (k @ q.mT).triu() @ dout


if __name__ == "__main__":
    run()
