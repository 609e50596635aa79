"""Draws the README's picture from a real check. Run it from the top of the repository."""

import io
import os
import subprocess
import sys
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

CASE = Path("cases/layer-norm-bwd")
ARGUMENTS = ["check", "-d", "rtx4090", "standalone.py"]


def picture() -> str:
    environment = {**os.environ, "FORCE_COLOR": "1", "NO_COLOR": "", "COLUMNS": "80", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "shmemdoctor", *ARGUMENTS]
    report = subprocess.run(command, cwd=CASE, env=environment, capture_output=True, encoding="utf-8").stdout
    lines = report.splitlines()
    end = next(number for number, line in enumerate(lines) if "note[" in line)
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(
        Text(f"$ shmemdoctor {' '.join(ARGUMENTS)}", "bold"), Text.from_ansi("\n".join(lines[2:end])), sep="\n"
    )
    # rich's own template loads a font from another site.
    head, _, rest = CONSOLE_SVG_FORMAT.partition("@font-face")
    template = head + rest[rest.index(".{unique_id}-matrix") :].replace("Fira Code", "Menlo, DejaVu Sans Mono")
    return console.export_svg(title="", theme=MONOKAI, code_format=template, unique_id="check")


if __name__ == "__main__":
    Path("docs/check.svg").write_text(picture(), encoding="utf-8")
