"""Makes random file operations, and prints all that it sees: file_operations.py FOLDER FIRST_SEED LAST_SEED."""

import contextlib
import ctypes
import errno
import mmap
import os
import random
import stat
import sys

NAMES, STEPS = ("a", "b", "c", "d"), 60
libc = ctypes.CDLL(None, use_errno=True)


def plant(top, seed):
    """Makes the tree that the operations find."""
    chance, folders, files = random.Random(seed), [top], []
    os.makedirs(top)
    for folder in folders:
        for name in chance.sample(NAMES, 3):
            path, kind = f"{folder}/{name}", chance.choice(["file", "file", "folder", "folder", "link", "twin"])
            if kind == "folder" and path.count("/") - top.count("/") < 3:
                os.mkdir(path)
                folders.append(path)
            elif kind == "link":
                os.symlink(chance.choice([*NAMES, *(f"{top}/{one}" for one in NAMES)]), path)
            elif kind == "twin" and files:
                os.link(chance.choice(files), path)
            else:
                with open(path, "w") as file:
                    file.write(f"old {len(files)}")
                os.chmod(path, chance.choice([0o644, 0o644, 0o755, 0o444]))
                files.append(path)


def described(status):
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return oct(status.st_mode), size, status.st_mtime if status.st_mtime < 1000 else None


def tree(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        kinds = entry.is_symlink(), entry.is_dir(follow_symlinks=False)
        yield entry.path, kinds, described(entry.stat(follow_symlinks=False))
        with contextlib.suppress(PermissionError):
            yield os.readlink(entry) if kinds[0] else list(tree(entry.path)) if kinds[1] else read(entry.path)


def read(path):
    with open(path, "rb") as file:
        return file.read()


@contextlib.contextmanager
def opened(path, flags, **options):
    descriptor = os.open(path, flags, 0o666, **options)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class Operations:
    def __init__(self, top, seed):
        self.top, self.chance, self.paths = top, random.Random(seed), []
        self.folder = os.open(top, os.O_RDONLY)

    def path(self):
        names = [self.chance.choice(NAMES) for _ in range(self.chance.choice([1, 1, 1, 2, 2, 3]))]
        start = self.chance.choice(["", "", "./", f"{self.top}/", f"{self.top}/"])
        self.paths.append(start + "/".join(names) + self.chance.choice([""] * 20 + ["/", "/."]))
        return self.paths[-1]

    def name(self):
        """Where two errors apply to a rename, Linux does not promise which comes."""
        return self.path().removesuffix(".")

    def do_write(self):
        more = self.chance.choice([os.O_TRUNC, os.O_APPEND, os.O_EXCL, 0, os.O_NOFOLLOW])
        with opened(self.path(), os.O_WRONLY | self.chance.choice([os.O_CREAT, os.O_CREAT, 0]) | more) as file:
            return os.write(file, b"%d" % self.chance.randrange(1000))

    do_write_again = do_write

    def do_map(self):
        with opened(self.path(), os.O_RDWR) as file:
            if os.fstat(file).st_size:
                with mmap.mmap(file, 0) as memory:
                    memory[0] = self.chance.randrange(65, 91)

    def do_read(self):
        return read(self.path())

    def do_stat(self):
        return described(os.stat(self.path(), follow_symlinks=self.chance.random() < 0.5))

    def do_list(self):
        return sorted(os.listdir(self.path()))

    def do_readlink(self):
        return os.readlink(self.path())

    def do_mkdir(self):
        os.mkdir(self.path())

    def do_rmdir(self):
        os.rmdir(self.path())

    def do_unlink(self):
        os.unlink(self.path())

    def do_rename(self):
        os.rename(self.name(), self.name())

    do_rename_again = do_rename

    def do_rename_with_flags(self):
        if libc.renameat2(-100, self.name().encode(), -100, self.name().encode(), self.chance.choice([1, 2])):
            raise OSError(ctypes.get_errno(), "")

    def do_symlink(self):
        os.symlink(self.path().rstrip("/."), self.path())

    def do_link(self):
        os.link(self.path(), self.path())

    def do_truncate(self):
        os.truncate(self.path(), self.chance.randrange(4))

    def do_chmod(self):
        os.chmod(self.path(), self.chance.choice([0o700, 0o755, 0o555]))

    def do_chmod_open_file(self):
        with opened(self.path(), os.O_RDONLY) as file:
            os.fchmod(file, 0o750)

    def do_utime(self):
        os.utime(self.path(), (1, self.chance.randrange(1000)), follow_symlinks=self.chance.random() < 0.5)

    def do_chdir(self):
        os.chdir(self.path())
        return os.getcwd()

    def do_go_up(self):
        if os.getcwd() != self.top:
            os.chdir("..")
        return os.getcwd(), sorted(os.listdir())

    def do_keep_folder_open(self):
        with opened(self.path(), os.O_RDONLY | os.O_DIRECTORY) as folder:
            os.dup2(folder, self.folder)

    def do_use_open_folder(self):
        if not os.readlink(f"/proc/self/fd/{self.folder}").endswith(" (deleted)"):
            with opened(self.chance.choice(NAMES), os.O_WRONLY | os.O_CREAT, dir_fd=self.folder):
                return sorted(os.listdir(self.folder))
        return None

    def do_empty_folder(self):
        """Removes entries while it lists them, as `rm -r` does."""
        with os.scandir(os.path.realpath(self.path(), strict=True)) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    (os.rmdir if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)


def play(top, seed):
    os.chdir(top)
    operations = Operations(top, seed)
    names = [name for name in dir(operations) if name.startswith("do_")]
    for step in range(STEPS):
        name = operations.chance.choice(names)
        try:
            seen = getattr(operations, name)()
        except OSError as error:
            seen = errno.errorcode[error.errno]
        print(f"{seed} {step} {name} {operations.paths} {seen}".replace(top, "TOP"))
        operations.paths.clear()
    print(seed, str(list(tree(top))).replace(top, "TOP"))
    os.close(operations.folder)


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        play(f"{sys.argv[1]}/{seed}", seed)
