"""Decides what happens when the host reads a value that was never computed: from a tensor, a file or a pipe."""

import contextlib
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up import floats
from shmemdoctor.made_up.callees import is_output_kept
from shmemdoctor.made_up.callers import reading_frame, use_of_read
from shmemdoctor.made_up.decisions import has_fallback
from shmemdoctor.made_up.libraries import Does, known_of_frame
from shmemdoctor.made_up.remainder import can_launch_later
from shmemdoctor.made_up.uses import Form, HostRead, Use
from shmemdoctor.program.rounds import Round
from shmemdoctor.program.script import summary_of
from shmemdoctor.protocol import Abandoned
from shmemdoctor.source import sites
from shmemdoctor.system import debug
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import EXACT, Origin, Origins
from shmemdoctor.virtual_gpu import serving
from shmemdoctor.virtual_gpu.forecast import Forecast

Answer = TypeVar("Answer")
_TRACEABLE = ("item", "tolist")
_SECONDS_OF_A_SHORT_START = 30
_IS_A_LIMIT = re.compile("too large|more than|used up|time limit")
_CONTAINERS = ("tolist", "numpy", "__array__")


class Ledger:
    """Carries the marks of values that travel through a file or to another process, where there is no room for them.

    Every process of the program sees what any has entered under a key.
    """

    def __init__(self, round_: Round) -> None:
        self._round, self._attempt, self._read = round_, 0, 0
        self._entries = defaultdict[str, Origins](frozenset)

    def add(self, key: str, origins: Origins) -> None:
        new = origins - self.get(key) if origins else EXACT
        if new:
            self._round.journal(f"marks-{self._attempt}").append(key, *map(astuple, new))

    def get(self, key: str) -> Origins:
        attempt = self._round.attempt
        if self._attempt != attempt:
            self._attempt, self._read = attempt, 0
            self._entries.clear()
        records = self._round.journal(f"marks-{attempt}").read()
        for name, *origins in records[self._read :]:
            self._entries[name] |= {Origin(*fields) for fields in origins}
        self._read = len(records)
        return self._entries.get(key, EXACT)


def printed_to(file: int | str) -> str:
    """Returns the ledger's key for what a process has printed to this pipe or file."""
    return f"printed {os.stat(file).st_ino}"


class Reads:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self.shown = EXACT
        """The script was given made-up values from these origins, because it only shows them."""
        self.ledger = Ledger(round_)
        self.forecast = Forecast(context, round_)
        self.on_filing: Callable[[Origins, HostRead], None] = lambda *_: None
        self._after_last_launch = EXACT
        """These were read when no launch could follow."""
        self._launch_follows: set[tuple[object, ...]] = set()
        self._steered_at: set[str] = set()
        self._gaps_at: set[tuple[str, str | None]] = set()

    def install(self, patches: Monkeypatches) -> None:
        floats.receive_for(self, patches)

    def is_wanted(self, origin: Origin) -> bool:
        return origin.key in self._round.wanted

    def deliver(self, value: Any, origins: Origins, how: str) -> Any:
        """Returns the value that the script gets from `tensor.item()` and the like."""
        frame = reading_frame()
        module = frame.f_globals.get("__name__")
        if module == "torch.nn.init" and how == "__bool__":
            return False  # no sample is rejected; the weights stay marked
        if type(value) is float and not math.isfinite(value) and not floats.is_assumed(origins):
            value = 0.0  # it is only made up
        return value if serving.is_collecting() else self._follow(frame, value, origins, how)

    def _follow(self, frame: FrameType, value: Any, origins: Origins, how: str) -> Any:
        traced = self._traced(value, origins, how)
        reading = HostRead(how, value)
        use = self._use(frame, reading, origins, is_traced=traced is not None)
        self.settle(use, origins, reading)
        return traced if use.startswith("kept") else self._steered(value, reading, use)

    def _steered(self, value: Any, reading: HostRead, use: Use) -> Any:
        """A test that may go either way saves its checkpoint once, since later code expects the file."""
        if use == "decides" or not reading.can_be_steered:
            return value
        site = self._context.sites.here()
        if site in self._steered_at:
            return value
        self._steered_at.add(site)
        return not value

    def show(self, origins: Origins, how: str) -> None:
        """The value becomes a text or a hash. This tool and Triton make those of a launch's arguments, as keys."""
        frame, caller = reading_frame(), sys._getframe(2).f_code
        is_own = sites.is_own(caller.co_filename) and caller.co_name != "__torch_function__"
        is_tritons = frame.f_globals.get("__name__", "").partition(".")[0] == "triton"
        if not self._context.in_script or is_tritons or (is_own and how != "data_ptr"):
            return
        reading, is_saving = HostRead(how), Does.SAVE_BY_ADDRESS in known_of_frame(frame)
        self.settle("filed" if is_saving else self._use(frame, reading, origins), origins, reading)

    def returned(self, frame: FrameType, callee: str, origins: Origins, form: Form, value: Any = None) -> None:
        """The frame is about to get such values from a call, in a form that has no room for marks."""
        reading = HostRead(callee, value if isinstance(value, int) else None)
        use: Use = self.analysed(lambda: use_of_read(frame, reading, form), "decides")
        self.settle("decides" if self.analysed(is_output_kept, True) else use, origins, reading)

    def compared(self, result: Any, origins: Origins, how: str) -> Any:
        """Returns what the script gets from comparing such a number, or from making an integer of it."""
        reading = HostRead(how, result)
        use = self._use(reading_frame(), reading, origins)
        self.settle(use, origins, reading)
        return self._steered(result, reading, use)

    def size_by(self, origins: Origins) -> None:
        """An operator's result takes its shape, or a number that it is given, from such values."""
        self.decide(origins)

    def may_raise(self, origins: Origins, error: type[Exception]) -> None:
        """The true values could raise this error here, and the made-up ones do not."""
        if self._context.in_script and self.analysed(lambda: has_fallback(error), True):
            self.decide(origins)

    def written(self, storages: Iterable[Any], origins: Origins) -> None:
        """Marks the storages. One that the host can read without torch, as through a NumPy view, counts as read."""
        for storage in storages:
            new = origins - marks.origins_of([storage]) if marks.is_shared(storage) else EXACT
            if new:
                self.decide(new)
            marks.add_origins(storage, origins)

    def compute_next_round(self, origins: Origins) -> bool:
        """Abandons this round, if another can compute the values."""
        unasked = {origin.key: origin.label for origin in origins if not self.is_wanted(origin)}
        if not unasked or self._round.is_last or self._is_in_vain() or self.forecast.obstacle(origins):
            return False
        self.forecast.promise(origins)
        is_first = not self._round.is_abandoned and self._context.task.program.kind != "suite"
        if is_first:
            self._round.owe({origin.key: origin.label for origin in origins if origin.is_kernel})
        self._round.abandon(unasked)
        if is_first:
            self._context.channel.send(Abandoned(self._context.sites.here()))
        return True

    def _is_in_vain(self) -> bool:
        """Tells whether a long program already has a gap of this kind, which another start would have too."""
        is_long = self._round.seconds > _SECONDS_OF_A_SHORT_START and not self._round.is_abandoned
        return is_long and any(said.notice.code == "uncomputed-value" for said in self._context.scope.said)

    def decide(self, origins: Origins, way_out: str = "") -> None:
        """The script is about to branch on such a value, or to size something by it. `way_out` would avoid that."""
        if serving.is_collecting():
            return
        if self._after_last_launch or self._is_after_last_launch():
            self._after_last_launch |= origins
            self.on_filing(origins, HostRead("", chooses_files=True))
        else:
            self._require(origins, way_out)

    def _is_after_last_launch(self) -> bool:
        """A loop asks at one place again and again. In doubt a launch follows, so that answer can be kept."""
        place = tuple((frame.f_code, frame.f_lasti) for frame in sites.frames())
        if place in self._launch_follows or self._round.is_abandoned or self._context.task.program.kind == "suite":
            return False
        self._launch_follows.add(place)
        if self.analysed(can_launch_later, True) or not self._round.is_whole_program():
            return False
        self._round.excuse_exit()  # its status may be made up
        self._round.mark_ended()
        return True

    def launching(self) -> None:
        """If one follows after all, by a way that the source does not show, what was read before it counts."""
        origins, self._after_last_launch = self._after_last_launch, EXACT
        if origins:
            self._require(origins)

    def _require(self, origins: Origins, way_out: str = "") -> None:
        debug.log("start", f"a made-up value decides at {self._context.sites.here()}")
        if self.compute_next_round(origins):
            return
        site = self._context.sites.here()
        if (site, self._context.scope.test) in self._gaps_at:  # a loop reads what ever more launches lie behind
            return
        self._gaps_at.add((site, self._context.scope.test))
        name, why = self.forecast.obstacle(origins) or (min(origin.label for origin in origins), "")
        message = f"the script depends on a value from {name}, which was not computed{f' ({why})' if why else ''}"
        self._context.gap("uncomputed-value", message, site, self._advice(why, way_out or self._way_out()))

    def _way_out(self) -> str:
        """Nobody can edit a line of an installed library."""
        frame = sites.user_frame()
        if not (frame and sites.is_installed(frame.f_code.co_filename)):
            return "give this value as a constant"
        library, caller = str(frame.f_globals.get("__name__")).partition(".")[0], self._context.sites.caller()
        asked = f" at {caller}" if caller else ""
        return f"switch off what {library} needs the value for{asked}, such as stopping early"

    def _advice(self, obstacle: str, way_out: str) -> str:
        """Smaller inputs only help against a limit."""
        ways = ["use smaller inputs", way_out] if _IS_A_LIMIT.search(obstacle) else [way_out]
        if self._context.task.program.kind != "suite":
            ways.append("check with --execute on a machine that has a GPU")
        return ", or ".join(ways)

    def doubt(self, error: BaseException) -> bool:
        """The script has died, perhaps of a value that it was given. Returns whether that can hide no launch."""
        if self._after_last_launch:
            message = f"after its last launch the script stopped on made-up values, with {summary_of(error)}"
            self._context.warn("unchecked-result", message, self._context.sites.of_error(error))
        elif self.shown and isinstance(error, ZeroDivisionError):
            self._require(self.shown)
        return bool(self._after_last_launch)

    def _use(self, frame: FrameType, reading: HostRead, origins: Origins, *, is_traced: bool = False) -> Use:
        if reading.how == "__reduce__" and frame.f_globals.get("__name__") == "torch.serialization":
            return "filed"
        reading.value = reading.value if isinstance(reading.value, (int, float, np.bool_)) else None
        plain: Form = "held" if reading.how in _CONTAINERS else "plain"
        if floats.is_assumed(origins):
            plain = "assumed"
        use: Use = self.analysed(lambda: use_of_read(frame, reading, "traced" if is_traced else plain), "decides")
        if use != "decides" and not is_traced and self.analysed(is_output_kept, True):
            return "decides"
        if use != "decides" and (reading.assumes_finite or plain == "assumed"):
            self.note_assumption()
        return use

    def analysed(self, question: Callable[[], Answer], in_doubt: Answer) -> Answer:
        """Puts a question about the script's source. An error in that must not reach the script, which may catch it."""
        try:
            return question()
        except RecursionError:  # the code is nested too deeply to follow
            return in_doubt
        except Exception as error:
            self._context.fault(error)
            return in_doubt

    def note_assumption(self) -> None:
        message = "values that were not computed are assumed to be finite, so no guard for NaN or infinity fired"
        self._context.warn("assumed-finite", message)

    def settle(self, use: Use, origins: Origins, reading: HostRead) -> None:
        if use == "decides":
            self.decide(origins)
        elif not origins <= self.shown:
            for descriptor in (1, 2):
                with contextlib.suppress(OSError):  # the script has closed it
                    self.ledger.add(printed_to(descriptor), origins)
        self.shown |= origins
        if use.endswith("filed"):
            self.on_filing(origins, reading)

    def _traced(self, value: Any, origins: Origins, how: str) -> Any:
        """Returns the value as floats that report their uses, or None if it has other parts."""
        if how not in _TRACEABLE:
            return None
        if isinstance(value, list):
            items = [self._traced(item, origins, how) for item in value]
            return None if any(item is None for item in items) else items
        return floats.Uncomputed(value, origins, self) if isinstance(value, float) else None
