"""Makes each launch as `--execute` would, on the stand-in GPU: with the edit that a fixes file has for it."""

import contextlib
import os
from pathlib import Path

import torch
from stand_in_gpu import launches  # noqa: F401

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.devices import find_device
from shmemdoctor.languages.interface import CaptureOptions
from shmemdoctor.languages.triton.language import LANGUAGE
from shmemdoctor.model import Fix
from shmemdoctor.source.sites import Sites
from shmemdoctor.store.fixes import read_fixes
from shmemdoctor.system.monkeypatches import Monkeypatches


class Sink:
    blame = contextlib.nullcontext

    def launched(self, launch, *, warmup=False):
        fixes = [Fix({}, 0, "compiled", recipe=entry.recipe) for entry in _entries]
        for fix in fixes:  # as the timing of a shortlist does
            launch.with_tensors(torch.clone).launcher(Candidate(0), fix, _loader)
        launchers = (launch.launcher(Candidate(0), fix, _loader) for fix in fixes)
        launcher = next(filter(None, launchers), None)
        if launcher is None:
            raise OverflowError
        launcher()


_entries = read_fixes(Path(os.environ["STAND_IN_FIXES"])).edits
_patches, _device = Monkeypatches(), find_device("rtx4090")
_options = CaptureOptions(_device, Sites(os.getcwd()), os.getcwd(), "", host=_device)
_loader = LANGUAGE.loader(_patches, _options)
LANGUAGE.capture(_patches, _options, Sink())
