"""Holds what the user's pytest and the probe's both do to their options."""

from typing import Any

WORKER = "shmemdoctor-worker"
"""This is the plugin that a pytest has if it runs inside the probe."""


def run_in_one_process(config: Any) -> None:
    """The probe forks the workers itself, so that they share one import of torch and one record of the launches."""
    if hasattr(config.option, "numprocesses"):
        vars(config.option).update(numprocesses=0, dist="no", distload=False, tx=[], looponfail=False)
