"""The frozen records that every part of the tool passes around."""

from shmemdoctor.model.device import Device
from shmemdoctor.model.footprint import Buffer, Depth, Excess, Footprint, Problem, Resource, Scalar, Setting
from shmemdoctor.model.launch import (
    Cause,
    Config,
    Edit,
    Evidence,
    Execution,
    Fix,
    Launch,
    LaunchVerdict,
    Observation,
    Recipe,
    Refusal,
)
from shmemdoctor.model.run import CaseNote, Expectation, Notice, Portable, Report, Run, RunVerdict

__all__ = [
    "Buffer",
    "CaseNote",
    "Cause",
    "Config",
    "Depth",
    "Device",
    "Edit",
    "Evidence",
    "Excess",
    "Execution",
    "Expectation",
    "Fix",
    "Footprint",
    "Launch",
    "LaunchVerdict",
    "Notice",
    "Observation",
    "Portable",
    "Problem",
    "Recipe",
    "Refusal",
    "Report",
    "Resource",
    "Run",
    "RunVerdict",
    "Scalar",
    "Setting",
]
