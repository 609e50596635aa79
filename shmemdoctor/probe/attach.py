"""The start-up hook calls this, in a new Python process below a checked program that has just imported torch."""

import json
from pathlib import Path

from shmemdoctor._version import __version__
from shmemdoctor.examination.context import Context
from shmemdoctor.languages import load_all
from shmemdoctor.model.codec import decode
from shmemdoctor.probe import setup
from shmemdoctor.probe.program import children
from shmemdoctor.probe.program.journal import Firsts
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.program.script import Deaths
from shmemdoctor.probe.suite.attempts import Attempts
from shmemdoctor.protocol import Channel, Plan
from shmemdoctor.source.sites import Sites


def attach(folder: str) -> None:
    written = json.loads(Path(folder, "ticket").read_text())
    if written["version"] != __version__:
        raise RuntimeError(f"it has version {__version__}, and the check runs with {written['version']}")
    ticket = decode(children.Ticket, written)
    plan = decode(Plan, json.loads(Path(ticket.probe, "plan.json").read_text()))
    task, firsts, languages = plan.tasks[ticket.task], Firsts(Path(ticket.firsts)), load_all()
    for language in languages.values():
        language.prepare(plan.folder)
    context = Context(plan, task, Channel(plan.folder, ticket.task), Sites(ticket.root), languages)
    if task.program.kind == "suite":
        round_: Round = Attempts(plan.folder, firsts, folder)
    else:
        round_ = Round(plan.folder, ticket.wanted, is_last=ticket.is_last, firsts=firsts, folder=folder)
    context.scope.test, context.scope.is_muted = round_.running, round_.is_stopping
    children.join(context, round_).record_status_at_exit()
    deaths = Deaths(context, round_)
    setup.install_in_child(context, round_, deaths)
    deaths.watch_child()
