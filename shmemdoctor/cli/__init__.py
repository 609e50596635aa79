"""The command line parses its flags, calls the API, renders the result and chooses the exit code."""

import sys
from typing import NoReturn

from shmemdoctor.errors import lack_of_packages

__all__ = ["app", "main"]

try:
    from shmemdoctor.cli.application import app, main
except ModuleNotFoundError as error:  # as after `pip install --no-deps`
    _lack = lack_of_packages("the command line", error)

    def main() -> NoReturn:
        print(f"error: {_lack}", file=sys.stderr)
        sys.exit(2)
