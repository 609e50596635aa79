"""Lists what the shell offers for the values of flags."""

from shmemdoctor.report import FORMATS


def devices(incomplete: str) -> list[str]:
    from shmemdoctor.devices import architectures, products

    earlier, comma, _ = incomplete.rpartition(",")
    names = ["local", "common", "all", *(one.name.lower().replace(" ", "") for one in (*products(), *architectures()))]
    return [f"{earlier}{comma}{name}" for name in names]


def cases() -> list[str]:
    from shmemdoctor.known_cases.registry import load_cases

    return [case.name for case in load_cases(())]


def formats() -> list[str]:
    return list(FORMATS)
