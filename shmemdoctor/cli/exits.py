"""Holds the exit codes."""

import enum

from shmemdoctor.model import Report


class Exit(enum.IntEnum):
    OK = 0
    FAILURE = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


def exit_for(*, failed: bool, complete: bool) -> Exit:
    return Exit.FAILURE if failed else Exit.OK if complete else Exit.INCOMPLETE


def exit_of_check(report: Report) -> Exit:
    return exit_for(failed=report.has_failure, complete=report.is_complete)
