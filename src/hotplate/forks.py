"""Locks, threads and temporary state that survive `fork`, as under `gunicorn --preload`.

A child has all of its parent's memory, but only the thread that forked. So a fork first lets other
threads finish what they do under a `Lock`, and pauses those that are generating at their next
`checkpoint`. The child then frees their locks and exits their `contextmanager`s, as if an
exception had ended their calls.
"""

import contextlib
import ctypes
import functools
import inspect
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import psutil
from tqdm.std import TqdmDefaultWriteLock

from hotplate.errors import HotplateError, summary

Owner = TypeVar("Owner")
Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

# A thread may be waiting for the one that forks, so no wait is endless.
_IDLE_SECONDS, _BUSY_SECONDS = 1.0, 60.0
_OMP_PAUSE_SOFT = 1
_REMEDY = "load the model after the fork, or start processes with the 'spawn' method"


@dataclass(eq=False)
class _Hold:
    """A region that a thread has entered: a lock, a context with `undo`, or `interruptible`."""

    lock: "Lock | None" = None
    undo: Callable[[], Any] | None = None
    thread: int = field(default_factory=threading.get_ident)


_holds: list[_Hold] = []  # of all threads, outermost first
_paused: set[int] = set()
_turnstile = threading.RLock()  # held during a fork
_forking: contextlib.ExitStack | None = None  # what to release after it
_module_count = 0  # of `sys.modules`, when our fork hook was last registered
_failure = ""  # why a child cannot use anything that it inherited
_before: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_in_child: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def before(owner: Owner, prepare: Callable[[Owner], None]) -> None:
    """Call `prepare(owner)` before each fork, for as long as `owner` lives."""
    _before[owner] = prepare


def in_child(owner: Owner, renew: Callable[[Owner], None]) -> None:
    """Call `renew(owner)` in each child, for as long as `owner` lives."""
    _in_child[owner] = renew


def finalize(owner: Any, clean_up: Callable[..., Any], *args: Any) -> "weakref.finalize[Any, Any]":
    """Like `weakref.finalize`, but run `clean_up` only in this process and never in a child."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == pid and clean_up(*args))


class TemporaryFolder:
    """Like `tempfile.TemporaryDirectory`, but a child does not delete it when it exits."""

    def __init__(self, prefix: str = "hotplate-", dir: Path | None = None) -> None:
        self.name = tempfile.mkdtemp(prefix=prefix, dir=dir)
        self.cleanup = finalize(
            self, functools.partial(shutil.rmtree, ignore_errors=True), self.name
        )

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, *_: object) -> None:
        self.cleanup()


class Lock:
    """A reentrant lock. A fork waits for it, unless its holder is `interruptible` inside it."""

    def __init__(self, device: str = "cpu") -> None:
        """`device` is the type of device that it guards. A GPU's driver does not survive a fork."""
        self._lock, self._refusal = threading.RLock(), ""
        self._device = device
        self.survives = device not in ("cuda", "xpu", "mps")
        in_child(self, Lock._renew)

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._refusal:
            raise HotplateError(f"this process was forked {self._refusal}; {_REMEDY}")
        if len(sys.modules) != _module_count:
            _register_first()
        while self._lock.acquire(blocking, timeout):
            _holds.append(hold := _Hold(self))
            if _forking is None or _lock_of(hold.thread, but=hold) or _is_forking():
                return True
            self.release()
            checkpoint()
        return False

    def release(self, *_: object) -> None:
        thread = threading.get_ident()
        # A child finds none while it leaves the contexts of a thread that is gone.
        for hold in _holds[::-1]:
            if hold.lock is self and hold.thread == thread:
                _holds.remove(hold)
                self._lock.release()
                return

    def is_held(self) -> bool:
        """Whether this thread holds it."""
        thread = threading.get_ident()
        return any(hold.lock is self and hold.thread == thread for hold in _holds[:])

    def abandon(self) -> None:
        """Release all that this thread holds of it, as an interrupt inside `release` may leave."""
        while self.is_held():
            self.release()
        with contextlib.suppress(RuntimeError):  # an interrupt may have left it without a record
            self._lock.release()

    __enter__ = acquire
    __exit__ = release

    def _renew(self) -> None:
        """In a child, free the lock, or refuse it for good if what it guards is unusable."""
        holders = {hold.thread for hold in _holds if hold.lock is self}
        if threading.get_ident() not in holders:
            self._lock = threading.RLock()
        if not self.survives:
            self._refusal = f"from one that had begun to use {self._device}, which cannot be shared"
        elif any(_lock_of(thread) for thread in holders - {threading.get_ident()}):
            self._refusal = "while another thread was changing a model"
        self._refusal = self._refusal or _failure


class Worker:
    """A thread that runs jobs in order. A child runs unfinished ones again, which must be safe."""

    def __init__(self, name: str, initializer: Callable[[], Any] | None = None) -> None:
        self._start = functools.partial(ThreadPoolExecutor, 1, name, initializer)
        self._pool: ThreadPoolExecutor | None = None
        self._unfinished: list[_Job] = []
        in_child(self, Worker._renew)

    def submit(self, run: Callable[[], Value]) -> Callable[[], Value]:
        """Queue `run`, and return a function that waits for its result."""
        pool, job = self._running(), _Job(run)
        self._unfinished.append(job)
        job.future = pool.submit(self._run, job)
        return functools.partial(self._result, job)

    def _run(self, job: "_Job") -> None:
        try:
            job.result = job.run()
        except Exception as error:
            job.error = error
        self._unfinished.remove(job)
        del job.run  # which holds on to memory

    def _result(self, job: "_Job") -> Any:
        if job in self._unfinished:
            self._running()
            job.future.result()
        if job.error:
            raise job.error
        return job.result

    def _running(self) -> ThreadPoolExecutor:
        """Return the thread's pool. A new one first gets the jobs that a fork cut short."""
        if self._pool is None:
            self._pool = self._start()
            for job in list(self._unfinished):
                job.future = self._pool.submit(self._run, job)
        return self._pool

    def _renew(self) -> None:
        self._pool = None


@dataclass(eq=False)
class _Job:
    """One function for a worker thread, and its outcome."""

    run: Callable[[], Any]
    future: Future[None] = field(init=False)
    result: Any = None
    error: Exception | None = None


@contextlib.contextmanager
def _holding(hold: _Hold) -> Iterator[None]:
    try:
        _holds.append(hold)
        yield
    finally:
        with contextlib.suppress(ValueError):  # a child has taken it off
            _holds.remove(hold)


def contextmanager(
    function: Callable[Arguments, Iterator[Value]],
) -> "Callable[Arguments, contextlib._GeneratorContextManager[Value]]":
    """Like `contextlib.contextmanager`, but a child exits the context if another thread was in it.

    Use it for state that other threads see, which would otherwise stay set in the child for good.
    """
    plain = contextlib.contextmanager(function)

    @contextlib.contextmanager
    @functools.wraps(function)
    def undoable(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Value]:
        context = plain(*args, **kwargs)
        undo = functools.partial(context.__exit__, SystemExit, None, None)
        with context as value, _holding(_Hold(undo=undo)):
            yield value

    return undoable


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Mark long work under a lock as safe for a child to abandon, so that a fork need not wait."""
    return _holding(_Hold())


def checkpoint() -> None:
    """Pause here while another thread forks.

    Anywhere else, this thread might be in native code and hold a lock that no child could free.
    """
    if _forking is not None and not _lock_of(thread := threading.get_ident()):
        _paused.add(thread)
        with _turnstile:
            _paused.discard(thread)


def _is_forking() -> bool:
    """Tell whether the fork in progress is this thread's own."""
    if is_ours := _turnstile.acquire(blocking=False):
        _turnstile.release()
    return is_ours


def _lock_of(thread: int, but: _Hold | None = None) -> Lock | None:
    """Return the innermost lock that `thread` holds, unless it is `interruptible` inside that."""
    holds = (h for h in _holds[::-1] if h.thread == thread and not h.undo and h is not but)
    return next((hold.lock for hold in holds), None)


def _others() -> set[int]:
    """Return the other threads that are inside one of our locks or contexts."""
    return {hold.thread for hold in _holds[:]} - {threading.get_ident()}


def _alive(hooks: weakref.WeakKeyDictionary[Any, Any]) -> Iterator[Callable[[], None]]:
    """Bind each hook to its owner, if that still lives."""
    owners = [reference() for reference in hooks.keyrefs()]  # other threads may add some
    return (functools.partial(hooks[owner], owner) for owner in owners if owner is not None)


def _wait_for_others() -> None:
    """Wait until the other threads have paused or left, or have stopped using the CPU.

    A busy thread may be importing, or inside a library, and hold locks that nobody would renew.
    """
    began = progressed = time.monotonic()
    spent = 0.0
    while running := _others() - _paused:
        now, before = time.monotonic(), spent
        ids = {thread.native_id for thread in threading.enumerate() if thread.ident in running}
        spent = sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ids)
        if spent != before or any(map(_lock_of, running)):
            progressed = now
        if now - progressed > _IDLE_SECONDS or now - began > _BUSY_SECONDS:
            return
        time.sleep(0.002)


def _register_first() -> None:
    """Register our fork hook again, so that it runs before those of modules imported since.

    The hook that was registered last runs first, and filelock's would block the threads that ours
    waits for.
    """
    global _module_count
    _module_count = len(sys.modules)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_prepare)


def _prepare() -> None:
    """Before a fork, bring the other threads to rest and run the `before` hooks."""
    global _forking, _failure
    # `subprocess` comes here only with a `preexec_fn`, and its child is about to be replaced.
    caller = getattr(inspect.currentframe(), "f_back", None)
    if caller and caller.f_globals.get("__name__") == "subprocess":
        return
    _turnstile.acquire()
    if _forking is not None:  # a later registration has run
        _turnstile.release()
        return
    _forking, _failure = contextlib.ExitStack(), ""
    _forking.callback(_turnstile.release)
    _wait_for_others()
    for prepare in _alive(_before):
        try:
            prepare()
        except OSError as error:  # Python would only print it, and fork all the same
            _failure = f"without weights of its own ({summary(error)})"
    # GNU OpenMP's child would wait for ever for this thread's team. The next operation starts one.
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)
    if (bars := TqdmDefaultWriteLock.th_lock).acquire(timeout=_IDLE_SECONDS):
        _forking.callback(bars.release)


def _resume() -> bool:
    """After a fork, let the other threads go on. Return whether `_prepare` had stopped them."""
    global _forking
    if _forking is None or not _is_forking():
        return False
    held, _forking = _forking, None
    held.close()
    return True


def _renew() -> None:
    """In the child, run the `in_child` hooks and exit the contexts of threads that are gone."""
    if not _resume():
        return
    for renew in _alive(_in_child):
        renew()
    gone = _others()
    left = [hold for hold in _holds if hold.thread in gone]
    _holds[:] = [hold for hold in _holds if hold.thread not in gone]
    _paused.clear()
    # Undoing a GPU's work would call its driver.
    stuck = {hold.thread for hold in left if hold.lock and not hold.lock.survives}
    if undos := [hold.undo for hold in left[::-1] if hold.undo and hold.thread not in stuck]:
        # On a thread of its own, since contexts restore torch's modes on the one that leaves them.
        with ThreadPoolExecutor(1) as thread:
            list(thread.map(lambda undo: undo(), undos))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare, after_in_parent=_resume, after_in_child=_renew)
