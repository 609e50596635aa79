"""Writes the table of languages.md from what each language declares. Run it from the repository's root."""

import re
from pathlib import Path

from shmemdoctor.languages import all_abilities

PAGE = Path(__file__).with_name("languages.md")
VENDORS = {"nvidia": "NVIDIA", "amd": "AMD"}
ROWS = {
    "`check` measures it": "measured_on",
    "`run` heals it with fewer stages": "fewer_stages_on",
    "`run` heals it by swap": "swap_on",
    "`run` folds a long grid": "folds_grids_on",
    "`run` caps registers": "caps_registers_on",
    "`run` heals tensor memory": "heals_tensor_memory",
    "`check` searches for an edit": "searches_edits",
    "An edit is tested on the CPU": "tests_edits",
    "Edits are ranked by speed": "ranks_edits",
    "A fixes file applies an edit": "stores_edits",
    "`--write-patch` writes an edit": "patches_edits",
    "`check --execute` launches it": "executes",
    "It can run as another GPU": "runs_as_device",
}


def cell(ability: bool | tuple[str, ...]) -> str:
    if not ability:
        return "No"
    if ability is True:
        return "Yes"
    return ", ".join(VENDORS[vendor] for vendor in ability)


def table() -> str:
    languages = all_abilities().values()
    rows = [["", *(language.title for language in languages)], ["---"] * (len(languages) + 1)]
    rows += [[label, *(cell(getattr(language, field)) for language in languages)] for label, field in ROWS.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), PAGE.read_text(), count=1))
