"""Makes the program's changes in the layer.

Before a call runs, whatever it touches is brought into the layer as it is. The kernel then does the work there, so
that the results and the errors are its own.
"""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from shmemdoctor.sandbox import scratch
from shmemdoctor.sandbox.linux import AT_FDCWD, AT_SYMLINK_FOLLOW, RENAME_EXCHANGE, RENAME_NOREPLACE, system_call
from shmemdoctor.sandbox.policy import SandboxPolicy, os_error, refused_write
from shmemdoctor.sandbox.view import STAND_IN, FilePlace, LayerView, Merged, is_inside

_REPOSITORY = r"(?:models|datasets|spaces|kernels)--[^/]+"
_IN_REPOSITORY = r"snapshots|(?:blobs|refs|trees|\.no_exist|snapshots/[0-9a-f]{40})(?:/.*)?"
# Each of these is matched against a path within a cache. The one for torch has `checkpoints`.
_FOLDER_OR_LINK = re.compile(rf"|checkpoints|(?:\.locks|blobs)(?:/.*)?|{_REPOSITORY}(?:/(?:{_IN_REPOSITORY}))?")
_NOTE = re.compile(rf"{_REPOSITORY}/(?:refs|\.no_exist|trees)/.*")
_DRAFT = re.compile(
    rf"checkpoints/[^/]+\.[0-9a-f]{{32}}\.partial|\.locks/.*\.lock|{_REPOSITORY}/(?:blobs/[^/]+\.incomplete"
    r"|(?:refs|trees)/.*\.tmp|tmp[_a-z0-9]{8}|(?:blobs/)?tmp_[0-9a-f-]{36})"  # the last two try links and modes
)

_KEEPS_NOTHING = re.compile(
    r"/proc/\d+/.*|/dev/(?:null|zero|full|u?random|tty|ptmx|pts/.*)"
    r"|/dev/(?:nvidia.*|nvmap|nvgpu/.*|nvhost.*|gdrdrv|kfd|dri/.*|dxg|infiniband/.*)"
)
_KERNEL_SETTINGS = ("/proc/", "/sys/")
_BYTECODE = "/__pycache__"


class Downloads:
    """Tells a download of a model, which is kept, from any other change to the caches of Hugging Face and torch.

    A download is written under a draft's name, and then renamed. So only the program's own drafts and new names are
    real: one that saves into the cache, or empties it, does that in the layer.
    """

    def __init__(self, environment: Mapping[str, str], command: Sequence[str]) -> None:
        variables = {**environment, **dict(word.split("=", 1) for word in command if "=" in word)}
        caches = variables.get("XDG_CACHE_HOME") or "~/.cache"
        hugging_face = variables.get("HF_HOME") or f"{caches}/huggingface"
        hub = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub"
        torch = variables.get("TORCH_HOME") or f"{caches}/torch"
        self.folders = _resolved(hub), _resolved(f"{torch}/hub")

    def holds(self, path: str) -> bool:
        return any(is_inside(path, folder) for folder in self.folders)

    def is_draft(self, path: str) -> bool:
        return self._matches(_DRAFT, path)

    def is_made_in_place(self, path: str, *, is_file: bool) -> bool:
        """Tells whether a download makes this with no draft: a folder, a link, or a note such as a branch's commit."""
        return self._matches(_NOTE if is_file else _FOLDER_OR_LINK, path)

    def _matches(self, pattern: re.Pattern[str], path: str) -> bool:
        return any(is_inside(path, folder) and pattern.fullmatch(path[len(folder) + 1 :]) for folder in self.folders)


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expandvars(os.path.expanduser(path)))


class Layer:
    def __init__(
        self, tops: Mapping[str, str], policy: SandboxPolicy, downloads: Downloads, on_change: Callable[[], object]
    ) -> None:
        self._allowed, self._downloads, self._on_change = policy.allowances.paths, downloads, on_change
        hidden = [policy.scratch, *(os.path.dirname(folder) for folder in tops.values())]
        self._real = {*hidden, *policy.caches, *policy.allowances.paths}
        self.view = LayerView(tops, self._real)
        self.changed: set[str] = set()
        self.unchanged_libraries = tuple(f"{folder}/" for folder in policy.libraries)
        self._moved: set[tuple[int, int]] = set()
        self._copied: set[tuple[int, int]] = set()
        self._pinned: set[str] = set()
        """The program could not move these away, so it must not copy and delete them either."""
        self._spare = tempfile.mkdtemp(dir=os.path.dirname(tops["/"]))
        for top, folder in tops.items():
            os.mkdir(folder)
            scratch.copy_attributes(top, folder)
        for place in (self.view.find(path, follow=False) for path in hidden):
            merged = self._merged(place.parent) if place.parent and not place.parent.is_real else None
            if merged:
                merged.taken.add(place.name)  # or `rm -r /tmp/*` would walk into the layer
        for path, host in policy.substitutes.items():
            self._substitute(path, host)
        self._substituted = {os.path.basename(path) for path in policy.substitutes}

    def is_as_on_disk(self, path: str) -> bool:
        """Tells at little cost whether the program may surely look at this path itself."""
        plain = os.path.normpath(path) if "/.." in path else path  # the dynamic loader climbs from library to library
        libraries = self.unchanged_libraries
        if path.startswith(libraries) and plain.startswith(libraries):
            return True
        return not self.changed and self._substituted.isdisjoint(path.split("/"))

    def for_writing(self, place: FilePlace, *, with_data: bool = True) -> str:
        """Returns the file whose content may be changed in place of one that exists."""
        if place.is_real or self.view.is_own(place.host) or place.kind in (stat.S_IFDIR, stat.S_IFLNK):
            return place.host  # the kernel refuses to write to the last two
        if _KEEPS_NOTHING.fullmatch(place.path):
            return place.host
        if place.host == place.path and self._downloads.is_draft(place.path):  # a lock, or a download that goes on
            self._real.add(place.path)
            return place.host
        self._require_access(place, os.W_OK)
        return self._copy(place, with_data=with_data)

    def for_attributes(self, place: FilePlace) -> str:
        """Returns the file whose mode, owner, times or links may be changed in place of this one."""
        status = place.require()
        if place.is_real or self.view.is_own(place.host) or place.path.startswith("/dev/pts/"):
            return place.host
        if os.geteuid() not in (0, status.st_uid) and not os.access(place.host, os.W_OK):
            raise os_error(errno.EPERM)
        if place.kind not in (stat.S_IFDIR, stat.S_IFLNK):
            return self._copy(place, with_data=True)
        self._note(place)
        return self._entry(place)

    def for_open_file(self, link: str) -> str | None:
        """Is `for_attributes` for a descriptor's link in /proc. Returns None if its file may be changed itself."""
        opened, status = os.readlink(link), os.stat(link)
        if self.view.is_own(opened) or not opened.startswith("/") or not status.st_nlink:
            return None
        identity = status.st_dev, status.st_ino
        if identity in self.view.twins:
            return self.view.twins[identity]
        if stat.S_ISREG(status.st_mode) and identity in self._moved and identity not in self._copied:
            self.view.twins[identity] = f"{self._spare}/{len(self.view.twins)}"  # the kernel has its old name
            scratch.copy_file(opened, self.view.twins[identity], with_data=True)
            return self.view.twins[identity]
        host = self.for_attributes(self.view.find(link, follow=True))
        return None if host == opened else host

    def for_new(self, place: FilePlace, *, is_file: bool) -> str:
        """Returns where to make something that is not there yet."""
        if place.status:
            raise os_error(errno.EEXIST)
        if self._downloads.is_draft(place.path) and self._is_new_on_disk(place):
            self._real.add(place.path)
            return self._on_disk(place)
        is_download = self._downloads.is_made_in_place(place.path, is_file=is_file)
        if place.is_real or (is_download and self._is_new_on_disk(place)):
            return self._on_disk(place)
        return self._changeable_entry(place)

    def for_nameless(self, folder: FilePlace) -> str:
        """Returns the folder in which to make a file with no name."""
        if folder.is_real or folder.kind != stat.S_IFDIR:
            return folder.host
        self._require_access(folder, os.W_OK | os.X_OK)
        return self._entry(folder)

    def remove(self, place: FilePlace, *, is_folder: bool) -> None:
        if place.status is None:
            raise os_error(errno.ENOENT)
        if any(is_inside(place.path, path) for path in self._pinned):
            raise os_error(errno.EACCES)
        entry = place.host if place.is_real else self._removable_entry(place)
        (os.rmdir if is_folder else os.unlink)(entry + place.ending)
        if is_folder:
            self.view.unmerge(place.path)

    def link(self, source: FilePlace, target: FilePlace) -> None:
        if target.ending and not target.status:
            raise os_error(errno.ENOENT)
        entry = self.for_new(target, is_file=True)
        host = self._entry(source) if source.kind == stat.S_IFDIR else self.for_attributes(source)
        # A file with no name is reached by following its link in /proc.
        flags = AT_SYMLINK_FOLLOW if host.startswith("/proc/") else 0
        system_call("linkat", AT_FDCWD, host, AT_FDCWD, entry, flags)

    def rename(self, source: FilePlace, target: FilePlace, flags: int) -> None:
        if source.status is None:
            raise os_error(errno.ENOENT)
        is_download = self._downloads.is_draft(source.path) and self._downloads.holds(target.path)
        is_same_file = target.status and os.path.samestat(source.status, target.status)
        if source.is_real and (target.is_real or (is_download and self._is_new_on_disk(target))):
            _rename(source.host + source.ending, self._on_disk(target) + target.ending, flags)
        elif flags & RENAME_EXCHANGE and (source.is_real or target.is_real):
            raise os_error(errno.EXDEV)
        elif source.is_real:
            self._move_from_disk(source, target, flags)
        elif target.is_real:
            self._move_to_disk(source, target, flags)
        elif not is_same_file or flags & RENAME_NOREPLACE or source.ending or target.ending:
            self._move_in_layer(source, target, flags)

    def discarded(self) -> list[str]:
        """Returns the paths that would now differ on the real disk. A folder stands for all that is in it."""
        differing = {path for path in self.changed if any(map(os.path.lexists, (path, self.view.in_layer(path))))}
        outermost = (path for path in differing if differing.isdisjoint(map(str, Path(path).parents)))
        return sorted(path for path in outermost if _BYTECODE not in path)

    def _substitute(self, path: str, host: str | None) -> None:
        """A substitute is no change of the program's. A folder that is missing or closed stays so."""
        try:
            place = self.view.find(path, follow=False)
        except OSError:
            return
        folder = self._merged(place.parent) if place.parent and not place.is_real else None
        if folder is None:
            return
        if host and place.name not in folder.taken:
            entry = self.view.in_layer(place.path)
            with scratch.unnoticed(os.path.dirname(entry)):
                os.symlink(STAND_IN + host, entry)
        folder.taken.add(place.name)

    def _move_in_layer(self, source: FilePlace, target: FilePlace, flags: int) -> None:
        old, new = self._changeable_entry(source), self._removable_entry(target)
        _rename(old + source.ending, new + target.ending, flags)
        self._moved.update((one.status.st_dev, one.status.st_ino) for one in (source, target) if one.status)
        if stat.S_IFDIR not in (source.kind, target.kind) or source.path == target.path:
            return
        moved, replaced = self.view.unmerge(source.path), self.view.unmerge(target.path)
        for folder in moved:
            self.view.merge(Merged(target.path + folder.path.removeprefix(source.path), folder.real, folder.taken))
        if flags & RENAME_EXCHANGE:
            for folder in replaced:
                self.view.merge(Merged(source.path + folder.path.removeprefix(target.path), folder.real, folder.taken))

    def _move_to_disk(self, source: FilePlace, target: FilePlace, flags: int) -> None:
        entry = self._changeable_entry(source)
        self._copy_over(source, self._on_disk(target) + target.ending, flags)
        self.view.unmerge(source.path)
        (scratch.remove_tree if source.kind == stat.S_IFDIR else os.unlink)(entry)

    def _copy_over(self, source: FilePlace, target: str, flags: int) -> None:
        """The layer may be on another file system than the disk, so a copy beside the target is renamed."""
        beside = tempfile.mkdtemp(dir=Path(target).parent, prefix=".shmemdoctor-")
        try:
            self._copy_out(source, f"{beside}/moved")
            _rename(f"{beside}/moved{source.ending}", target, flags)
        finally:
            scratch.remove_tree(beside)

    def _copy_out(self, place: FilePlace, target: str) -> None:
        if place.kind != stat.S_IFDIR:
            shutil.copy2(place.host, target, follow_symlinks=False)
            return
        os.mkdir(target)
        for name in self.view.names_in(place):
            self._copy_out(self.view.child(place, name), f"{target}/{name}")
        shutil.copystat(place.host, target)

    def _move_from_disk(self, source: FilePlace, target: FilePlace, flags: int) -> None:
        if any(is_inside(source.path, path) for path in self._allowed):
            self._pinned.add(source.path)
            raise refused_write(target.path, f"moving {source.path} there would lose it")
        entry = self._removable_entry(target)
        self._copy_over(source, entry + target.ending, flags)
        self.view.unmerge(target.path)
        (scratch.remove_tree if source.kind == stat.S_IFDIR else os.unlink)(source.host)

    def _is_new_on_disk(self, place: FilePlace) -> bool:
        if place.path in self._downloads.folders:
            return place.path not in self.changed
        return place.parent is not None and place.parent.host == place.parent.path and not os.path.lexists(place.path)

    def _on_disk(self, place: FilePlace) -> str:
        """Makes the folders above a real place real too, where the program has made them in the layer."""
        folder = place.parent
        if folder and not folder.is_real:
            if self.view.is_own(folder.host):
                os.makedirs(self._on_disk(folder), exist_ok=True)
                self.view.merge(Merged(folder.path, folder.path, set(os.listdir(folder.host))))
                self.changed.discard(folder.path)
            if folder.path in self.view.merged and not os.path.lexists(self.view.in_layer(place.path)):
                self.view.merged[folder.path].taken.discard(place.name)
        return place.path

    def _removable_entry(self, place: FilePlace) -> str:
        """A folder that is not empty must not look so in the layer."""
        entry = self._changeable_entry(place)
        if place.path in self.view.merged:
            for name in self.view.names_in(place)[:1]:
                self._entry(self.view.child(place, name))
                if not os.listdir(entry):  # that one is real, and has no entry
                    raise os_error(errno.ENOTEMPTY)
        return entry

    def _changeable_entry(self, place: FilePlace) -> str:
        """Returns the entry of something that is about to be made, removed or renamed."""
        if place.parent is None or place.path in self.view.tops:
            raise os_error(errno.EBUSY)
        if place.parent.path not in self.changed:  # or its mode in the layer decides
            self._require_access(place.parent, os.W_OK | os.X_OK)
        if place.path.startswith(_KERNEL_SETTINGS):
            raise refused_write(place.path, "it is a setting of the kernel")
        self._note(place)
        return self._entry(place)

    def _entry(self, place: FilePlace) -> str:
        """Takes a name into the layer, and returns its path there. The program sees no difference."""
        entry = self.view.in_layer(place.path)
        if place.parent is None or place.path in self.view.merged or place.is_real:
            return entry
        folder = self._merged(place.parent)
        if folder is None or place.name in folder.taken:
            return entry
        with scratch.unnoticed(os.path.dirname(entry)):
            if place.kind == stat.S_IFDIR:
                os.mkdir(entry)
                scratch.copy_attributes(place.host, entry)
                self.view.merge(Merged(place.path, place.host))
            elif place.kind == stat.S_IFLNK:
                os.symlink(os.readlink(place.host), entry)
                scratch.copy_attributes(place.host, entry)
            elif place.status:
                os.symlink(STAND_IN + place.host, entry)
        folder.taken.add(place.name)
        return entry

    def _merged(self, folder: FilePlace) -> Merged | None:
        """Returns None for a folder that the program has made."""
        if not self.view.is_own(folder.host):
            self._entry(folder)
        return self.view.merged.get(folder.path)

    def _copy(self, place: FilePlace, *, with_data: bool) -> str:
        assert place.status is not None
        if place.path.startswith(_KERNEL_SETTINGS):
            raise refused_write(place.path, "it is a setting of the kernel")
        if place.kind != stat.S_IFREG:
            raise refused_write(place.path, "it is a device, a pipe or a socket that is not the program's own")
        entry = self._entry(place)
        folder = os.path.dirname(entry)
        if with_data and 512 * place.status.st_blocks > shutil.disk_usage(folder).free / 2:
            raise refused_write(place.path, "a copy would take more than half of the free space in TMPDIR")
        with scratch.unnoticed(folder), tempfile.TemporaryDirectory(dir=folder) as draft:
            scratch.copy_file(place.host, f"{draft}/copy", with_data=with_data)
            os.replace(f"{draft}/copy", entry)
        self._copied.add((place.status.st_dev, place.status.st_ino))
        if place.status.st_nlink > 1 and os.stat(entry).st_dev == os.stat(self._spare).st_dev:
            twin = f"{self._spare}/{len(self.view.twins)}"
            os.link(entry, twin)
            self.view.twins[place.status.st_dev, place.status.st_ino] = twin
        self._note(place)
        return entry

    def _note(self, place: FilePlace) -> None:
        if place.path in self.changed:
            return
        self.changed.add(place.path)
        if _BYTECODE in place.path:  # Python does as well without it
            return
        if any(is_inside(place.path, one) or is_inside(one, place.path) for one in self.unchanged_libraries):
            self.unchanged_libraries = ()
        self._on_change()

    def _require_access(self, place: FilePlace, rights: int) -> None:
        """Fails as the real call would have, for want of a right or on a read-only disk."""
        system_call("faccessat", AT_FDCWD, place.host, rights)


def _rename(old: str, new: str, flags: int) -> None:
    system_call("renameat2", AT_FDCWD, old, AT_FDCWD, new, flags)
