"""Renders what `devices`, `cases` and `cache` print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shmemdoctor.model import Device
from shmemdoctor.model.codec import encode
from shmemdoctor.report import View, words
from shmemdoctor.report.formats.json_report import device_fields, document
from shmemdoctor.report.page import Page

if TYPE_CHECKING:
    from shmemdoctor.known_cases.registry import Case
    from shmemdoctor.runner.storage import Stored


def devices_json(products: Sequence[Device], architectures: Sequence[Device]) -> str:
    return document({"devices": encode(products), "architectures": encode(architectures)})


def devices_text(products: Sequence[Device], architectures: Sequence[Device], common: Sequence[str], view: View) -> str:
    page = Page(view)
    page.line((f"{'arch':8}{'shared memory':>18}  products", "bold"))
    for architecture in architectures:
        limit = f"{architecture.shared_memory} B {words.kibibytes(architecture.shared_memory):>4} KiB"
        names = ", ".join(product.name for product in products if product.arch == architecture.arch)
        page.line(names, label=(f"{architecture.arch:8}{limit:>18}  ", "cyan"), hang=28)
    page.blank()
    page.line(", ".join(common), label=("common: ", "bold"))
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
