"""Works out which of Triton's errors its autotuner swallows."""

import inspect
import re

from triton.runtime.autotuner import Autotuner

_bench = Autotuner._bench


def is_swallowed(error: BaseException) -> bool:
    """This is read from the autotuner itself, since the list has grown from release to release."""
    handlers = " ".join(re.findall(r"^        except (.*):$", inspect.getsource(_bench), re.MULTILINE))
    caught = set(re.findall(r"\w+", handlers))
    return any(kind.__name__ in caught for kind in type(error).__mro__)
