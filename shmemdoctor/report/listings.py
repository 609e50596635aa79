"""Renders what `devices`, `cases`, `cache` and `env` print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shmemdoctor._version import __version__
from shmemdoctor.model import Device
from shmemdoctor.model.codec import encode
from shmemdoctor.report import View, words
from shmemdoctor.report.json_report import device_fields, document
from shmemdoctor.report.page import Page

if TYPE_CHECKING:
    from shmemdoctor.checking.packages import Stored
    from shmemdoctor.environment import Environment
    from shmemdoctor.known_cases.registry import Case


def devices_json(products: Sequence[Device], architectures: Sequence[Device]) -> str:
    return document({"devices": encode(products), "architectures": encode(architectures)})


def devices_text(products: Sequence[Device], architectures: Sequence[Device], common: Sequence[str], view: View) -> str:
    page = Page(view)
    page.line((f"{'arch':8}{'shared memory':>18}  products", "bold"))
    for architecture in architectures:
        limit = f"{architecture.shared_memory} B {words.kibibytes(architecture.shared_memory):>4} KiB"
        names = ", ".join(product.name for product in products if product.arch == architecture.arch)
        page.line(names, label=(f"{architecture.arch:8}{limit:>18}  ", "cyan"), hang=28)
    page.paragraph(", ".join(common), label=("common: ", "bold"))
    return page.finish()


def cases_json(cases: Sequence["Case"]) -> str:
    entries = [
        {**encode(case.note), "kind": case.kind, "device": device_fields(case.device), "tune": case.tune}
        for case in cases
    ]
    return document({"cases": entries})


def cases_text(cases: Sequence["Case"], view: View) -> str:
    page = Page(view)
    for case in cases:
        page.line((case.name, "bold"), f" on {case.device.label}")
        page.line(case.title, indent=2)
        if case.source:
            page.line((case.source, "dim"), indent=2)
    return page.finish()


def cache_json(folder: str, stored: Sequence["Stored"]) -> str:
    return document({"folder": folder, "entries": encode(stored)})


def cache_text(folder: str, stored: Sequence["Stored"], view: View) -> str:
    page = Page(view)
    page.line((folder, "bold"), "" if stored else " holds nothing")
    for entry in stored:
        page.line(entry.name, label=f"{words.mebibytes(entry.bytes):>12}  ")
    return page.finish()


def environment_json(found: "Environment") -> str:
    return document(encode(found))


def environment_text(found: "Environment", view: View) -> str:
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
    access = "" if found.cache_writable else ", read-only"
    facts = [
        ("shmemdoctor", __version__),
        ("python", f"{found.python} on {found.system}"),
        ("torch", f"{found.torch} ({found.torch_build})" if found.torch else "not installed"),
        ("triton", f"{found.triton}; {match}" if found.triton else "not installed"),
        ("driver", found.driver or "none found"),
        *(("gpu", gpu) for gpu in gpus or ["none found"]),
        ("cache", f"{found.cache} ({words.mebibytes(found.cache_bytes)}{access})"),
    ]
    for name, text in facts:
        page.line(text, label=(f"{name:13}", "bold"))
    page.blank()
    for ability in found.abilities:
        label = ("can     ", "green") if ability.available else ("cannot  ", "yellow")
        page.line(f"{ability.name}: {ability.detail}", label=label)
    return page.finish()
