"""Defines Triton's side of the language interface."""

import contextlib
import importlib
import os
from typing import Any

import torch
import triton
import triton.testing

from shmemdoctor.languages.interface import CaptureOptions, Compilation, Language, LaunchSink, Loader, Measure
from shmemdoctor.languages.stored_fixes import StoredFixes
from shmemdoctor.languages.triton import compiler_shims, loader
from shmemdoctor.languages.triton.capture import TritonCapture
from shmemdoctor.languages.triton.compilation import build_identity
from shmemdoctor.languages.triton.driver import install_driver
from shmemdoctor.languages.triton.fixes import install_fixes
from shmemdoctor.languages.triton.host import TritonHost
from shmemdoctor.languages.triton.loader import TritonLoader
from shmemdoctor.languages.triton.self_test import store_one
from shmemdoctor.model import Device
from shmemdoctor.system.monkeypatches import Monkeypatches

_IMPORTED_ON_FIRST_USE = ("compiler.code_generator", "experimental.gluon", "language.extra.cuda.libdevice")


class Triton(Language):
    name, version = "Triton", triton.__version__
    asserts = ((triton.testing, "assert_close"),)

    def prepare(self, scratch: str) -> None:
        compiler_shims.use_folder(os.path.join(scratch, "triton"))
        compiler_shims.skip_build_hash()
        compiler_shims.do_without_rocm_linker()

    def preload(self) -> None:
        build_identity()  # any other process reads Triton's files at its first launch, if it has one
        for name in _IMPORTED_ON_FIRST_USE:
            with contextlib.suppress(ImportError):  # an older Triton lacks some
                importlib.import_module(f"triton.{name}")

    def pretend(self, patches: Monkeypatches, device: Device) -> None:
        install_driver(patches, device)

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        host = TritonHost(options, sink)
        patches.enter_context(compiler_shims.intercept(host.stand_in))
        TritonCapture(host).install(patches)

    def loader(self, patches: Monkeypatches, options: CaptureOptions) -> Loader:
        return TritonLoader(options).install(patches)

    def execute_as(self, patches: Monkeypatches, device: Device, host: Device) -> None:
        loader.aim_driver(patches, device)
        if device.arch != host.arch:
            loader.assemble_for(patches, host)

    def trivial_kernel(self, options: CaptureOptions) -> Compilation:
        no_sink: Any = None  # a warm-up that nothing captures asks nothing of it
        with compiler_shims.intercept(TritonHost(options, no_sink).stand_in):
            compilation: Compilation = store_one.warmup(torch.float32, grid=(1,)).compilation
        return compilation

    def apply(self, fixes: StoredFixes, measure: Measure) -> None:
        install_fixes(fixes, measure)


LANGUAGE = Triton()
