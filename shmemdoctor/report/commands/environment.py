"""Renders what `env` prints. It is meant to be pasted into a bug report."""

from typing import TYPE_CHECKING

from shmemdoctor._version import __version__
from shmemdoctor.model.codec import encode
from shmemdoctor.report import View, words
from shmemdoctor.report.formats.json_report import document
from shmemdoctor.report.page import Page

if TYPE_CHECKING:
    from shmemdoctor.environment import Environment


def as_json(found: "Environment") -> str:
    return document(encode(found))


def as_text(found: "Environment", view: View) -> str:
    page = Page(view)
    match = {
        True: f"matches torch, which wants {found.triton_wanted}",
        False: f"DOES NOT MATCH torch, which wants {found.triton_wanted}",
        None: "this torch names no Triton to match",
    }[found.triton_matches]
    gpus = [
        f"{gpu.local_index}: {gpu.driver_name} ({gpu.arch}), {gpu.shared_memory} B of shared memory a block, "
        f"{gpu.multiprocessors} multiprocessors, {gpu.memory / 2**30:.0f} GiB"
        for gpu in found.gpus
    ]
    facts = [
        ("shmemdoctor", __version__),
        ("python", f"{found.python} on {found.system}"),
        ("torch", f"{found.torch} ({found.torch_build})" if found.torch else "not installed"),
        ("triton", f"{found.triton}; {match}" if found.triton else "not installed"),
        ("driver", found.driver or "none found"),
        *(("gpu", gpu) for gpu in gpus or ["none found"]),
        (
            "cache",
            f"{found.cache} ({words.mebibytes(found.cache_bytes)}{'' if found.cache_writable else ', read-only'})",
        ),
    ]
    for name, text in facts:
        page.line(text, label=(f"{name:13}", "bold"))
    page.blank()
    for ability in found.abilities:
        label = ("can     ", "green") if ability.available else ("cannot  ", "yellow")
        page.line(f"{ability.name}: {ability.detail}", label=label)
    return page.finish()
