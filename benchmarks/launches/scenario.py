"""This module holds what the scripts share: the command line, the inputs, and imports that skip heavy packages."""

import argparse
import importlib.util
import itertools
import math
import sys
import types
from pathlib import Path

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
SCENARIOS = {}


def scenario(function):
    """Offer a function of a size and a dtype on the command line, under its own name."""
    SCENARIOS[function.__name__] = function
    return function


def stretch_parser():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--stretch", type=float, default=1, help="multiply the length of every sequence by this")
    return parser


def stretched(*lengths):
    """Return these numbers of tokens as the command line has scaled them."""
    factor = stretch_parser().parse_known_args()[0].stretch
    return [round(length * factor) for length in lengths]


def main():
    """Run the scenario that the command line names, and save its tensors if asked to."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__, parents=[stretch_parser()])
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("size", type=int, help="the head dimension, unless the scenario says otherwise")
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("--save", metavar="PATH", help="write the outputs and gradients here, as a list of tensors")
    args = parser.parse_args()
    torch.manual_seed(0)
    tensors = SCENARIOS[args.scenario](args.size, DTYPES[args.dtype])
    if args.save:
        torch.save([tensor.detach().cpu() for tensor in tensors], args.save)


def randn(*shape, dtype=torch.float32, scale=1.0):
    """Draw normal values on the CPU, so that every GPU gets the same ones."""
    return (torch.randn(shape) * scale).to(dtype).to("cuda")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values).to(dtype).to("cuda")


def offsets(lengths, dtype=torch.int32):
    """Return where each packed sequence starts, followed by the total length."""
    return ints([0, *itertools.accumulate(lengths)], dtype)


def page_table(lengths, page):
    """Give each sequence its own pages in a shuffled order, and return the table and the number of pages."""
    count = len(lengths) * math.ceil(max(lengths) / page)
    return ints(torch.randperm(count).view(len(lengths), -1)), count


def differentiate(function, *inputs):
    """Run a function forward and backward, and return its first output and the gradients of its inputs."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    if isinstance(output, tuple):
        output = output[0]
    output.backward(randn(*output.shape, dtype=output.dtype))
    return [output, *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def stub(name, **attributes):
    """Put a module with only these attributes in the place of the real one."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__dict__.update(attributes)
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)


def enter_empty(*packages):
    """Make these installed packages and their parents importable without running their `__init__` files."""
    for package in packages:
        top, *parts = package.split(".")
        loaded = sys.modules.get(top)
        root = (loaded.__path__ if loaded else importlib.util.find_spec(top).submodule_search_locations)[0]
        for depth in range(len(parts) + 1):
            name = ".".join([top, *parts[:depth]])
            if name not in sys.modules:
                stub(name, __path__=[str(Path(root, *parts[:depth]))])
