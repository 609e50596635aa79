"""Holds the frozen records that every part of the tool passes around."""

from shmemdoctor.model.device import Device
from shmemdoctor.model.footprint import Buffer, Depth, Dispatch, Excess, Footprint, Problem, Resource, Scalar, Setting
from shmemdoctor.model.launch import (
    Basis,
    Cause,
    Choice,
    Config,
    Edit,
    Evidence,
    Excerpt,
    Execution,
    Fix,
    Generated,
    Launch,
    LaunchVerdict,
    Observation,
    Paste,
    Recipe,
    Refusal,
    Ruling,
    Speed,
    Turn,
    Usage,
    Veto,
    Wiring,
)
from shmemdoctor.model.run import (
    CaseNote,
    Comparison,
    Expectation,
    Notice,
    Patch,
    Portable,
    Report,
    Run,
    RunVerdict,
    SuiteItem,
    Unpatched,
    VersionChange,
)
