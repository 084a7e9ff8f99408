"""Keeps mapped weights intact when somebody overwrites their file, as `cp` does.

A private mapping shows later writes to its file, and reading past a cut end kills the process. With
a lease, Linux makes a writer wait. A thread then copies the weights to a nameless file, maps that
at the same addresses, and lets the writer go on. Until then, nothing is copied.
"""

import contextlib
import ctypes
import math
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from hotplate import forks
from hotplate.errors import HotplateError
from hotplate.weights import pages
from hotplate.weights.host import file_system_of, spare_ram
from hotplate.weights.region import Spill

if sys.platform == "linux":
    import fcntl

_POLL_SECONDS = 0.1
_CHUNK_BYTES = 16 << 20
_BREAK_SECONDS = Path("/proc/sys/fs/lease-break-time")  # how long a writer waits at most
# Elsewhere a lease may be granted, and yet another machine can write.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}


class MappedFile:
    """A file, and the addresses at which weights are mapped from it."""

    def __init__(
        self, descriptor: int, path: Path, cache: Path, before_copy: Callable[[], Any] | None = None
    ) -> None:
        self.path, self._cache, self._before_copy = path, cache, before_copy
        self._hold(os.dup(descriptor))
        self._ranges: dict[weakref.ref[Any], tuple[int, int]] = {}
        self._is_lost = self._is_done = self.is_leased = False
        self._safe_until, self._stamp = -math.inf, self._take_stamp()

    def _hold(self, descriptor: int) -> None:
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        self._close = weakref.finalize(self, self._file.close)
        self._close.atexit = False  # the watcher outlives those

    def cover(self, owner: Any, address: int, nbytes: int) -> None:
        """Protect these addresses for as long as `owner`, which keeps them mapped, lives."""
        start, end = address - address % mmap.PAGESIZE, address + nbytes
        self._ranges[weakref.ref(owner, self._drop)] = start, end + -end % mmap.PAGESIZE

    def _drop(self, owner: "weakref.ref[Any]") -> None:
        if self._ranges.pop(owner, None) and not self._ranges:
            self._look()
            self._is_done = True

    def lease(self) -> bool:
        """Take a lease, and return whether writers will now wait. Only a file's owner gets one."""
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and file_system_of(self.path) in _LOCAL:
                self._take_lease()
                self.is_leased = True
                _watcher.add(self)
        return self.is_leased

    def _take_lease(self) -> None:
        self._patience = int(_BREAK_SECONDS.read_text())
        # A lease belongs to an open file, which mappings and forked processes must not share.
        descriptor = os.open(f"/proc/self/fd/{self._file.fileno()}", os.O_RDONLY)
        self._close()
        self._hold(descriptor)
        # A writer is announced by a signal. The usual one would kill us, and this one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        self._look()

    def _holds_lease(self) -> bool:
        return (
            sys.platform == "linux" and fcntl.fcntl(self._file, fcntl.F_GETLEASE) == fcntl.F_RDLCK
        )

    def _take_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.fstat(self._file.fileno())
        except OSError:  # another machine has deleted it
            return None
        return status.st_size, status.st_mtime_ns

    def _look(self) -> None:
        """Mark the weights as lost if the file changed while no lease held writers back."""
        if self._is_done:
            return
        now, stamp = time.monotonic(), self._take_stamp()
        if stamp and self._holds_lease():
            self._safe_until = now + self._patience
        if time.monotonic() < self._safe_until:  # it was only touched
            self._stamp = stamp
        elif stamp != self._stamp and not self._is_done:
            self._is_lost = True

    def check(self) -> None:
        """Raise if the file was written before its weights could be copied."""
        self._look()
        if self._is_lost:
            raise HotplateError(
                f"{self.path} was overwritten while this model's weights were mapped from it; "
                "load the model again, and replace a file that is in use by renaming a new one"
            )

    @property
    def is_safe_for_good(self) -> bool:
        """Whether its weights have been copied or dropped in time."""
        return self._is_done and not self._is_lost

    def make_private(self) -> None:
        """Map a copy in the file's place. Without room for one, `check` is all that is left."""
        with contextlib.suppress(OSError, HotplateError):
            if self._before_copy:
                self._before_copy()
            # The owners are held, so that nothing else can be mapped at their addresses meanwhile.
            held = [(owner(), span) for owner, span in self._ranges.copy().items()]
            chunks = list(_chunks(sorted(span for owner, span in held if owner is not None)))
            with self._nameless_file(sum(nbytes for _, nbytes in chunks)) as copy:
                for address, nbytes in chunks:
                    self._move(address, nbytes, copy.fileno(), os.fstat(copy.fileno()).st_size)
            self._is_done = True

    def _nameless_file(self, nbytes: int) -> IO[bytes]:
        if sys.platform == "linux" and nbytes <= spare_ram():
            return os.fdopen(os.memfd_create("hotplate-weights"), "r+b", buffering=0)
        return tempfile.TemporaryFile(dir=Spill(self._cache).folder(), buffering=0)

    def _move(self, address: int, nbytes: int, copy: int, offset: int) -> None:
        """Write one chunk to the file `copy`, and map it in the original's place."""
        map_copy = pages.mapper(address, nbytes, copy, offset, shared=False)
        while True:
            # From the mapping, which has the edits. Where the kernel reads, a cut file is an error.
            if os.pwrite(copy, (ctypes.c_char * nbytes).from_address(address), offset) < nbytes:
                raise OSError("the copy is incomplete")
            # While a writer waits, other threads go on, and may be editing these very weights.
            stored = os.pread(copy, nbytes, offset) if self.is_leased else None
            self.check()
            if stored is None or stored == ctypes.string_at(address, nbytes):
                return map_copy()

    def attend(self) -> bool:
        """Give way to a writer that waits. Return whether the lease is still held."""
        self._look()
        if not self._is_done and self._holds_lease():
            return True
        if not self._is_done:
            self.make_private()
        self._safe_until, self.is_leased = -math.inf, False
        with contextlib.suppress(OSError):  # it has run out
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return False

    def renew(self) -> None:
        """Take a new lease in a forked child, since the parent drops its own once it has a copy."""
        self._safe_until = -math.inf
        with contextlib.suppress(OSError):  # a writer is there already, which `attend` finds
            self._take_lease()


def _chunks(spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the address and size of each piece of these sorted ranges, which may overlap."""
    done = 0
    for start, end in spans:
        for address in range(max(start, done), end, _CHUNK_BYTES):
            yield address, min(_CHUNK_BYTES, end - address)
        done = max(done, end)


class _Watcher:
    """Polls all leases from one thread. A signal handler would have to wait for the main one."""

    def __init__(self) -> None:
        self._files: list[MappedFile] = []
        self._lock, self._is_running = forks.Lock(), False
        forks.in_child(self, _Watcher._renew)

    def add(self, file: MappedFile) -> None:
        with self._lock:
            self._files.append(file)
            self._start()

    def _start(self) -> None:
        if self._files and not self._is_running:
            threading.Thread(target=self._run, name="hotplate-leases", daemon=True).start()
            self._is_running = True

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            ended = [file for file in self._files[:] if not file.attend()]
            with self._lock:
                self._files = [file for file in self._files if file not in ended]
                if not self._files:
                    self._is_running = False
                    return

    def _renew(self) -> None:
        self._is_running = False
        for file in self._files:
            file.renew()
        self._start()


_watcher = _Watcher()
