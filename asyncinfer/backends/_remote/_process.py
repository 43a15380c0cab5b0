"""The transport to child processes."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from typing import TYPE_CHECKING

import attrs

from ..._errors import BackendUnavailableError
from .._contract import Call, Session
from .._options import LoadOptions
from ._backend import RemoteBackend
from ._channel import Channel, anonymous_memory
from ._protocol import POLL_SECONDS, Blame, Link, Message, WorkerLostError

if TYPE_CHECKING:
    from ..._model._source import ModelSource

SERIAL = struct.Struct("Q")

# The child finds modules where the parent does, and never imports the parent's `__main__`.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__package__}._child import main; main(*sys.argv[2:])"
)


class ProcessBackend(RemoteBackend):
    """An engine in child processes, where a crash fails only the request that caused it.

    `backends=["onnxruntime:process"]` makes one. Children are started as calls overlap, so the
    runtime's thread budget bounds their number.

    Args:
        inner_name: The backend that the children run, such as `"onnxruntime"`.
    """

    def __init__(self, inner_name: str) -> None:
        super().__init__(f"{inner_name}:process")
        self._inner_name = inner_name

    def _launch(self) -> Link:
        if os.name != "posix":
            raise BackendUnavailableError("child processes need a POSIX system")
        return ChildLink(self._inner_name)

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        """Load a model in one child. Others get it when they are first needed."""
        # A child may have been started in another working directory.
        target, libraries = options.optimized_model_path, options.custom_op_libraries
        options = attrs.evolve(
            options,
            optimized_model_path=target and os.path.abspath(target),
            custom_op_libraries=libraries
            and [os.path.abspath(path) if os.path.exists(path) else path for path in libraries],
        )
        return self._open(source, options, call, call.threads)


class ChildLink(Link):
    grace_seconds = 0.15

    def __init__(self, engine: str) -> None:
        import fcntl

        super().__init__()
        # Keeps a late stop from being written to a descriptor that was closed and reused.
        self._stops_lock = threading.RLock()
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            bell, their_bell = _socket_pair(ours, theirs)
            self._stops, their_stops = _socket_pair(ours, theirs)
            self._stops.setblocking(False)
            # Python's own timeout would add a poll, and a wait for the GIL, to every call.
            interval = struct.pack("ll", 0, int(POLL_SECONDS * 1e6))
            bell.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
            memory = ours.enter_context(anonymous_memory())
            self._channel = ours.enter_context(contextlib.closing(Channel(bell, memory)))
            lifeline = ours.enter_context(tempfile.TemporaryFile())
            fcntl.lockf(lifeline, fcntl.LOCK_EX)

            passed = [file.fileno() for file in (their_bell, their_stops, memory, lifeline)]
            path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, path, engine, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                # Out of the terminal's reach: Ctrl-C is for the parent to handle.
                start_new_session=True,
            )
            self._resources = ours.pop_all()

    def shrink(self) -> None:
        self._channel.shrink()

    def _send(self, request: Message) -> None:
        try:
            self._channel.send(request)
        except ConnectionError:
            raise WorkerLostError("had died while idle", Blame.KILLED) from None

    def _receive(self) -> Message | None:
        try:
            return self._channel.receive(copy=True)
        except BlockingIOError:
            # A fork made while the child was being started keeps its socket open after its death.
            if self._process.poll() is None:
                return None
        except ConnectionError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        raise _death(self._process.returncode)

    def _interrupt(self, serial: int) -> None:
        with self._stops_lock, contextlib.suppress(OSError):
            self._stops.send(SERIAL.pack(serial), socket.MSG_NOSIGNAL)

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()
        with self._stops_lock:
            self._stops.close()
        self._resources.close()


def _socket_pair(*owners: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for owner, end in zip(owners, pair, strict=True):
        owner.push(end)
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


def _death(status: int | None) -> WorkerLostError:
    if status is None or status >= 0:
        return WorkerLostError(f"exited with status {status}", Blame.UNKNOWN)
    sent = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return WorkerLostError(how, Blame.KILLED if sent else Blame.CRASHED)
