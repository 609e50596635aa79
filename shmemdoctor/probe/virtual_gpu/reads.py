"""Decides what happens when the host reads a value that was never computed."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from shmemdoctor.examination.context import Context
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.virtual_gpu.uncomputed import Uncomputed
from shmemdoctor.protocol import Abandoned
from shmemdoctor.source import sites
from shmemdoctor.source.callees import LOGGERS
from shmemdoctor.source.uses import Form, Use, reading_frame, use_of_read
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import EXACT, Origin, Origins

_TRACEABLE = ("item", "tolist")
_CONTAINERS = ("tolist", "numpy", "__array__")


class Reads:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self.shown = EXACT
        """The script was given made-up values from these origins, because it only shows them."""
        self.filed = EXACT
        """It has written some from these to a file."""

    def is_wanted(self, origin: Origin) -> bool:
        return origin.key in self._round.wanted

    def deliver(self, value: Any, origins: Origins, how: str) -> Any:
        """Returns the value that the script gets from `tensor.item()` and the like."""
        frame = reading_frame()
        module = frame.f_globals.get("__name__")
        if module == "torch.amp.grad_scaler" and frame.f_code.co_name != "get_scale":
            return type(value)(0)  # no infinities, so that the optimizer's own kernels are seen
        if module == "torch.nn.init" and how == "__bool__":
            return False  # no sample is rejected; the weights stay marked
        return self._follow(frame, value, origins, how)

    def _follow(self, frame: FrameType, value: Any, origins: Origins, how: str) -> Any:
        traced = self._traced(value, origins, how)
        use = self._use(frame, how, is_traced=traced is not None)
        self._settle(use, origins)
        return traced if use.startswith("kept") else value

    def show(self, origins: Origins, how: str) -> None:
        """The value becomes a text or a hash. This tool and Triton make those of a launch's arguments, as keys."""
        frame, caller = reading_frame(), sys._getframe(2)
        is_key = (
            caller.f_code.co_name != "__torch_function__"
            and sites.is_own(caller.f_code.co_filename)
            and how != "data_ptr"
        )
        module = frame.f_globals.get("__name__", "")
        if self._context.in_script and not is_key and module.partition(".")[0] != "triton":
            self._settle("filed" if module.startswith("safetensors.") else self._use(frame, how), origins)

    def compared(self, result: Any, origins: Origins, how: str) -> Any:
        """Returns what the script gets from comparing such a number, or from making an integer of it."""
        self._settle(self._use(reading_frame(), how), origins)
        return result

    def size_by(self, origins: Origins) -> None:
        """An operator's result takes its shape, or a number that it is given, from such values."""
        self.decide(origins)

    def written(self, storages: Iterable[Any], origins: Origins) -> None:
        """Marks the storages. One that the host can read without torch, as through a NumPy view, counts as read."""
        for storage in storages:
            if marks.is_shared(storage) and (new := origins - marks.origins_of([storage])):
                self.decide(new)
            marks.add_origins(storage, origins)

    def compute_next_round(self, origins: Origins) -> bool:
        """Abandons this round, if another can compute the values."""
        unasked = {origin.key: origin.label for origin in origins if not self.is_wanted(origin)}
        if not unasked or self._round.is_last or any(origin.obstacle for origin in origins):
            return False
        if not self._round.is_abandoned and self._context.task.program.kind != "suite":
            self._context.channel.send(Abandoned())
            self._round.owe({origin.key: origin.label for origin in origins if origin.is_kernel})
        self._round.abandon(unasked)
        return True

    def decide(self, origins: Origins) -> None:
        """The script is about to branch on such a value, or to size something by it."""
        if not self.compute_next_round(origins):
            blocked = sorted((origin for origin in origins if origin.obstacle), key=lambda origin: origin.key)
            origin = blocked[0] if blocked else min(origins, key=lambda origin: origin.key)
            why = f" ({origin.obstacle})" if origin.obstacle else ""
            message = f"the script depends on a value from {origin.label}, which was not computed{why}"
            advice = "use smaller inputs, or give this value as a constant"
            self._context.gap("uncomputed-value", message, self._context.sites.here(), advice)

    def doubt_shown(self) -> None:
        """The script has died in a way that a value which it only shows may have caused."""
        if self.shown:
            self.decide(self.shown)

    def _use(self, frame: FrameType, how: str, *, is_traced: bool = False, asserted: Use = "decides") -> Use:
        if how in ("__bool__", "__index__") and not LOGGERS.match(frame.f_globals.get("__name__", "")):
            return "decides"
        form: Form = "traced" if is_traced else "held" if how in _CONTAINERS else "plain"
        return use_of_read(frame, how, form, asserted)

    def _settle(self, use: Use, origins: Origins) -> None:
        if use == "decides":
            self.decide(origins)
        self.shown |= origins
        self.filed |= origins if use.endswith("filed") else EXACT

    def _traced(self, value: Any, origins: Origins, how: str) -> Any:
        if how not in _TRACEABLE:
            return None
        if isinstance(value, list):
            items = [self._traced(item, origins, how) for item in value]
            return None if any(item is None for item in items) else items
        return Uncomputed(value, origins, self) if isinstance(value, float) else None
