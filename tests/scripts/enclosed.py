"""Runs a command in the sandbox alone, with no torch: enclosed.py ALLOWANCES COMMAND... It prints the events last."""

import json
import os
import sys
import sysconfig
from pathlib import Path

from shmemdoctor.model.codec import decode
from shmemdoctor.protocol import Allowances, Channel
from shmemdoctor.sandbox.enclosure import start
from shmemdoctor.sandbox.policy import SandboxPolicy, Witness
from shmemdoctor.sandbox.scratch import scratch_folder
from shmemdoctor.system import processes
from shmemdoctor.system.starting import become


class AfterALaunch(Witness):
    def has_made_up_values(self):
        return True


processes.adopt_orphans()
with scratch_folder() as scratch:
    policy = SandboxPolicy(
        scratch, decode(Allowances, json.loads(sys.argv[1])), libraries=(sysconfig.get_path("stdlib"),)
    )
    pid, sandbox = start(lambda: become(sys.argv[2:]), policy, Path(scratch), AfterALaunch(Channel(scratch)))
    status = os.waitpid(pid, 0)[1]
    processes.kill_descendants(sparing=lambda: sandbox)
    os.waitpid(*sandbox, 0)
    print(f"\nevents:{Channel(scratch).path.read_text()}", end="")
sys.exit(os.waitstatus_to_exitcode(status))
