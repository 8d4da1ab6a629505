"""A private copy-on-write view of every file system, which is gone when the process is.

Each folder that has no mount below it gets an overlay whose changes stay in memory. The others
are rebuilt entry by entry, since the kernel lets no overlay hide a mount.
"""

import os
import re
import shutil
import stat
import struct
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hotlap.scripts.containment.foreign import adopt_ahead, is_blocked, make_folders
from hotlap.scripts.containment.retrying import retry_refused_writes
from hotlap.scripts.containment.syscalls import call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
# In a folder that is rebuilt, so much is copied to stay writable. The rest is read-only.
_COPIED_BYTES, _COPIED_BYTES_OF_PROJECT = 2**22, 2**30


def enter(folder: Path, writable: Sequence[Path], favoured: Sequence[Path]) -> None:
    """`folder` is empty. `writable` stay real. `favoured` are where the script may well write."""
    cwd, mounts = Path.cwd(), _mounts()
    in_user_namespace = _unshare()
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    space = folder / "view"
    space.mkdir()
    call("mount", "tmpfs", space, "tmpfs", 0, None)
    view = _View(space, mounts, favoured, writable, in_user_namespace)
    view.mirror(Path("/"))
    for path in writable:
        call("mount", path, view.place(path), None, _BIND, None)
    if not view.overlays:
        raise OSError("no overlay could be mounted")
    if in_user_namespace:
        view.keep_way_out()
        retry_refused_writes(view.unblock)
    os.chroot(view.place(Path("/")))
    os.chdir(cwd)


def _unshare() -> bool:
    """Returns whether that took a user namespace, in which other users' files are nobody's."""
    with suppress(PermissionError):
        call("unshare", _NEW_MOUNTS)
        return False
    user, group = os.getuid(), os.getgid()
    call("unshare", _NEW_USERS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


def _mounts() -> dict[Path, str]:
    """Each mount point, with its type of file system."""
    found = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        point = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), line.split(" ")[4])
        found[Path(point)] = line.partition(" - ")[2].split(" ")[0]
    return found


class _View:
    def __init__(
        self,
        space: Path,
        mounts: dict[Path, str],
        favoured: Sequence[Path],
        writable: Sequence[Path],
        unprivileged: bool,
    ) -> None:
        self._space, self._mounts, self._favoured = space, mounts, favoured
        self._above_mounts = {parent for point in mounts for parent in point.parents}
        # The first of each lets a folder be renamed or removed; older kernels need the second.
        self._options = [",userxattr" if unprivileged else ",redirect_dir=on", ""]
        self._unprivileged, self._writable = unprivileged, writable
        # Where the real files are, seen from this process.
        self._real = Path("/")
        self.overlays = 0

    def place(self, path: Path) -> Path:
        return self._space / "root" / path.relative_to("/")

    def has_mounts_below(self, path: Path) -> bool:
        return path in self._above_mounts

    def mirror(self, path: Path) -> None:
        self.place(path).mkdir()
        if path in _KERNELS_OWN:
            call("mount", path, self.place(path), None, _BIND | _RECURSIVE, None)
        elif self._mounts.get(path) == "autofs":
            self._show_read_only(path)
        elif self.has_mounts_below(path):
            self._rebuild(path)
        elif not self._overlay(path, self.place(path), self._favoured):
            self._show_read_only(path)

    def keep_way_out(self) -> None:
        """Before entering the view, for `unblock`."""
        self._real = Path(f"/proc/self/fd/{os.open('/', os.O_PATH)}")

    def unblock(self, path: Path) -> None:
        """Inside the view: give the highest folder that can't be changed an overlay of its own.

        That hides no change, since a change below it would have had to copy it up.
        """
        folders = [each for each in (*reversed(path.parents), path) if each.is_dir()]
        if top := next(filter(is_blocked, folders), None):
            self._overlay(top, top, [top, folders[-1]])
            os.chdir(Path.cwd())

    def _overlay(self, path: Path, place: Path, favoured: Sequence[Path]) -> bool:
        lower = self._real / path.relative_to("/")
        own = Path(tempfile.mkdtemp(dir=self._real / self._space.relative_to("/")))
        upper, work = own / "upper", own / "work"
        for folder in (upper, work):
            folder.mkdir()
        try:
            descriptor = os.open(lower, os.O_PATH)  # its name may hold commas and colons
        except OSError:
            return False
        try:
            upper.chmod(stat.S_IMODE(os.fstat(descriptor).st_mode) | stat.S_IRWXU)
            if self._unprivileged:
                self._adopt(path, lower, upper, favoured)
            for more in self._options:
                layers = f"lowerdir=/proc/self/fd/{descriptor},upperdir={upper},workdir={work}"
                with suppress(OSError):
                    call("mount", "overlay", place, "overlay", 0, layers + more)
                    self.overlays += 1
                    return True
        finally:
            os.close(descriptor)
        return False

    def _adopt(self, path: Path, lower: Path, upper: Path, favoured: Sequence[Path]) -> None:
        for wanted in dict.fromkeys(favoured):
            if wanted.is_relative_to(path):
                adopt_ahead(lower, upper, wanted.relative_to(path))
            elif path.is_relative_to(wanted) and wanted != Path("/"):
                adopt_ahead(lower, upper, Path())
        for bound in self._writable:  # so that `unblock` never hides these
            if bound.is_relative_to(path):
                with suppress(OSError):
                    make_folders(lower, upper, bound.relative_to(path))

    def _rebuild(self, path: Path) -> None:
        try:
            entries = list(os.scandir(path))
        except OSError:
            self._show_read_only(path)
            return
        room = _COPIED_BYTES_OF_PROJECT if path in self._favoured[:2] else _COPIED_BYTES
        for entry in entries:
            source = Path(entry.path)
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:  # a dead network mount, say
                continue
            if stat.S_ISLNK(status.st_mode):
                self.place(source).symlink_to(source.readlink())
            elif stat.S_ISDIR(status.st_mode):
                self.mirror(source)
            elif stat.S_ISREG(status.st_mode) and status.st_size <= room and self._copy(source):
                room -= status.st_size
            else:
                self.place(source).touch()
                self._show_read_only(source)

    def _copy(self, source: Path) -> bool:
        with suppress(OSError):
            return os.access(source, os.W_OK) and bool(shutil.copy2(source, self.place(source)))
        return False

    def _show_read_only(self, path: Path) -> None:
        try:
            call("mount", path, self.place(path), None, _BIND | _RECURSIVE, None)
        except OSError:  # the script finds it empty, which harms nothing
            return
        attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        place = self.place(path)
        call("syscall", _MOUNT_SETATTR, _AT_CWD, place, _AT_RECURSIVE, attributes, len(attributes))
