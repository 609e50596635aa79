"""Holds the frozen records that every part of the tool passes around."""

from shmemdoctor.model.device import Device
from shmemdoctor.model.fix import (
    Basis,
    Choice,
    Edit,
    Evidence,
    Fix,
    Paste,
    Recipe,
    Refusal,
    Safety,
    Speed,
    Turn,
    Veto,
    Wiring,
)
from shmemdoctor.model.footprint import (
    Buffer,
    Depth,
    Dispatch,
    Excess,
    Execution,
    Footprint,
    Heal,
    Problem,
    Resource,
    Scalar,
    Setting,
)
from shmemdoctor.model.launch import (
    Cause,
    Config,
    Excerpt,
    Generated,
    Launch,
    LaunchVerdict,
    Observation,
    Ruling,
    Usage,
)
from shmemdoctor.model.patch import Patch, Patched, Survey, Unpatched, Variation
from shmemdoctor.model.run import (
    Answer,
    CaseNote,
    Comparison,
    Coverage,
    Expectation,
    Notice,
    Portable,
    Protection,
    Report,
    Run,
    RunVerdict,
    Sandbox,
    SuiteItem,
    VersionChange,
)
