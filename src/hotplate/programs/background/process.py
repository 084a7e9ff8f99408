"""The caller's end of the helper process: a thread that passes orders and replies on."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO

from hotplate import forks
from hotplate.errors import HotplateError
from hotplate.options import MAX_BUILD_TIMEOUT, build_timeout, records_folder
from hotplate.programs.background.orders import Destination, Reply
from hotplate.programs.background.supervisor import SLOWDOWN
from hotplate.programs.disk_cache import STAGING_FOLDER, DiskCache
from hotplate.programs.failures import reason_for
from hotplate.programs.guards import Guards
from hotplate.programs.program import NoProgram
from hotplate.programs.target import target

_COMMAND = [sys.executable, "-P", "-m", "hotplate.programs.background.supervisor"]
_ATTEMPTS = 2  # the system may have killed it for memory that is free again
_POLL_SECONDS = 0.1
_STOPPING_SECONDS = 10.0


class HelperProcess:
    """Runs a helper while there are orders, and none otherwise, since it holds much memory.

    The thread touches no tensor and no model, so it needs none of their locks.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination, self._target = destination, target(destination.device)
        self.not_before = 0.0  # a `monotonic` time, which may move, that `start` waits for
        self._unanswered: dict[int, bytes] = {}
        self._replies: list[Reply] = []
        self._connection: Connection | None = None
        self._lock = forks.Lock()
        self._reset()
        forks.in_child(self, HelperProcess._reset)

    def _reset(self) -> None:
        """After a fork the helper is the parent's. The child keeps the orders for its own."""
        if self._connection:
            self._connection.close()
        self._thread: threading.Thread | None = None
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._connection, self._is_stopping = None, False
        self._sent: set[int] = set()

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    @property
    def has_orders(self) -> bool:
        return bool(self._unanswered)

    def send(self, number: int, order: bytes) -> None:
        """Add an order. A helper that is running gets it with its next batch."""
        with self._lock:
            self._unanswered[number] = order

    def withdraw(self, number: int) -> bool:
        """Take an order back. Return False if that is too late, so that a reply will come."""
        with self._lock:
            return number not in self._sent and self._unanswered.pop(number, None) is not None

    def take_replies(self) -> list[Reply]:
        with self._lock:
            replies, self._replies = self._replies, []
        return replies

    def start(self, max_workers: int) -> None:
        with self._lock:
            if self._thread is None:
                # Python would wait for any other thread before it lets `stop` run at exit.
                thread = threading.Thread(
                    target=self._run, args=[max_workers], name="hotplate-background", daemon=True
                )
                self._is_stopping = False
                thread.start()
                self._thread = thread

    def wait(self) -> None:
        """Wait until a helper that is running has answered every order."""
        if thread := self._thread:
            thread.join()

    def stop(self) -> None:
        """Kill the helper. What it has published stays, and other orders wait for `start`."""
        with self._lock:
            self._is_stopping, thread = True, self._thread
            if self._supervisor:
                self._supervisor.terminate()
        if thread and thread is not threading.current_thread():
            thread.join(_STOPPING_SECONDS)

    # The thread

    def _run(self, max_workers: int) -> None:
        deaths = 0
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():  # Ctrl-C has struck `start`
                    return
                if self._is_stopping or not self._unanswered:
                    self._thread = None
                    return
            if time.monotonic() < self.not_before:
                time.sleep(_POLL_SECONDS)
                continue
            try:
                self._run_helper(max_workers)
            except Exception as error:
                deaths += 1
                if deaths >= _ATTEMPTS:
                    is_ours = isinstance(error, HotplateError)
                    self._fail_all(str(error) if is_ours else reason_for(error, "building"))

    def _run_helper(self, max_workers: int) -> None:
        """Serve one helper until it has nothing left to do. Raise if it dies."""
        with contextlib.ExitStack() as stack:
            output = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            DiskCache(self._destination.cache).require_writable()
            with self._lock:
                if self._is_stopping:
                    return
                connection, theirs = Pipe()
                self._connection = stack.enter_context(connection)
                with theirs:
                    supervisor = self._supervisor = self._spawn(theirs, output)
            try:
                self._exchange(connection, max_workers)
                has_died = False
            except (EOFError, OSError):
                has_died = not self._is_stopping
            finally:
                with self._lock:
                    self._connection = None
                    self._sent.clear()
                    connection.close()
                status = supervisor.wait()
            output.seek(0)
            text = output.read().decode(errors="replace")
        if os.environ.get("HOTPLATE_BUILD_LOG"):
            sys.stderr.write(text)
        if has_died:
            last_words = "".join(f" ({line[:200]})" for line in text.strip().splitlines()[-1:])
            raise HotplateError(
                f"the background builder died with status {status}{last_words}; "
                "compile=True builds without it"
            )

    def _spawn(self, connection: Connection, output: IO[bytes]) -> "subprocess.Popen[bytes]":
        cache = self._destination.cache.absolute()
        lock = records_folder(cache) / "locks" / self._target
        environment = os.environ | {
            # The caller may have found hotplate by a path that only it knows.
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "HOTPLATE_BUILD_TIMEOUT": str(min(SLOWDOWN * build_timeout(), MAX_BUILD_TIMEOUT)),
            "TQDM_DISABLE": "1",
        }
        return subprocess.Popen(
            [*_COMMAND, str(os.getpid()), lock, cache / STAGING_FOLDER],
            stdin=connection.fileno(),
            stdout=output,
            stderr=output,
            env=environment,
            process_group=0,  # Ctrl-C may only be meant to end an image
        )

    def _exchange(self, connection: Connection, max_workers: int) -> None:
        while True:
            reply: Reply | None = connection.recv()
            with self._lock:
                if reply is not None:
                    self._unanswered.pop(reply.number, None)
                    self._replies.append(reply)
                    continue
                batch, self._sent = dict(self._unanswered), set(self._unanswered)
            if not batch:
                return
            connection.send((self._destination, max_workers, batch))

    def _fail_all(self, reason: str) -> None:
        failure = NoProgram(Guards({}, []), reason)
        with self._lock:
            self._replies += [Reply(number, failure) for number in self._unanswered]
            self._unanswered.clear()
