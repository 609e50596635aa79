"""The frozen records that every part of the tool passes around."""

from shmemdoctor.model.device import Device
from shmemdoctor.model.footprint import Depth, Excess, Footprint, Problem, Resource, Scalar, Setting
from shmemdoctor.model.launch import Config, Evidence, Fix, Launch, LaunchVerdict, Refusal
from shmemdoctor.model.run import CaseNote, Expectation, Notice, Report, Run, RunVerdict

__all__ = [
    "CaseNote",
    "Config",
    "Depth",
    "Device",
    "Evidence",
    "Excess",
    "Expectation",
    "Fix",
    "Footprint",
    "Launch",
    "LaunchVerdict",
    "Notice",
    "Problem",
    "Refusal",
    "Report",
    "Resource",
    "Run",
    "RunVerdict",
    "Scalar",
    "Setting",
]
