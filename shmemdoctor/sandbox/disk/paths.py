"""Says where each system call has its path, and finds what that leads to."""

import errno
from dataclasses import dataclass

from shmemdoctor.sandbox.disk.view import Place, View
from shmemdoctor.sandbox.linux.syscalls import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW
from shmemdoctor.sandbox.linux.tracee import Call
from shmemdoctor.sandbox.policy import os_error


@dataclass(frozen=True)
class PathArgument:
    """Each number is the index of an argument."""

    index: int
    folder: int | None = None
    """A relative path starts at this descriptor."""
    flags: int | None = None
    follows: bool = True
    """The call follows a link at the end of the path, unless its flags say otherwise."""

    def is_descriptor(self, call: Call) -> bool:
        """Tells whether the call has no path, and means what its descriptor has open."""
        if self.folder is None:
            return False
        return not call.arguments[self.index] or bool(self._flags(call) & AT_EMPTY_PATH and not call.text(self.index))

    def place(self, call: Call, view: View, *, follow: bool | None = None) -> Place:
        """A call that makes or removes a name passes `follow=False`, which holds even before a trailing slash."""
        start = f"/proc/{call.thread}/cwd"
        if self.folder is not None and call.integer(self.folder) != AT_FDCWD:
            start = call.descriptor(self.folder)
        if self.is_descriptor(call):
            return view.find(start, follow=True)
        text, flags = call.text(self.index), self._flags(call)
        if not text:
            raise os_error(errno.ENOENT)
        if follow is None:
            follow = not flags & AT_SYMLINK_NOFOLLOW if self.follows else bool(flags & AT_SYMLINK_FOLLOW)
            follow = follow or text.endswith("/")
        path = text if text.startswith("/") else f"{start}/{text}"
        return view.find(path, follow=follow, pid=call.process.pid, thread=call.thread)

    def _flags(self, call: Call) -> int:
        return 0 if self.flags is None else call.integer(self.flags)


PATH, LINK, AT = PathArgument(0), PathArgument(0, follows=False), PathArgument(1, folder=0)


def at(flags: int, *, follows: bool = True) -> PathArgument:
    return PathArgument(1, 0, flags, follows)
