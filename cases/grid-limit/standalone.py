"""Finds the nearest centroid in many small problems, which the second axis of the grid counts."""

import torch
import triton
import triton.language as tl

PROBLEMS, POINTS, CENTROIDS = 65536, 8, 4


@triton.jit
def nearest_centroid(points_ptr, centroids_ptr, distances_ptr, points, CENTROIDS: tl.constexpr, BLOCK: tl.constexpr):
    problem = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(points_ptr + problem * points + rows, mask=rows < points, other=0.0)
    centres = tl.load(centroids_ptr + problem * CENTROIDS + tl.arange(0, CENTROIDS))
    nearest = tl.min(tl.abs(x[:, None] - centres[None, :]), 1)
    tl.store(distances_ptr + problem * points + rows, nearest, mask=rows < points)


def make_inputs(device: str) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(PROBLEMS, size, generator=generator).to(device) for size in (POINTS, CENTROIDS))


def run(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    points, centroids = make_inputs(device)
    distances = torch.empty_like(points)
    nearest_centroid[lambda meta: (triton.cdiv(POINTS, meta["BLOCK"]), PROBLEMS)](
        points, centroids, distances, POINTS, CENTROIDS=CENTROIDS, BLOCK=32
    )
    return (distances,)


def reference(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    points, centroids = make_inputs(device)
    return ((points[:, :, None] - centroids[:, None, :]).abs().amin(2),)


if __name__ == "__main__":
    run()
