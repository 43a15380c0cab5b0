"""The program that a child process runs.

Its main thread answers requests, a second passes on stops, and a third waits for the parent to
die. The end of a pipe cannot show that, since any fork of the parent keeps the pipe open. So the
parent holds a record lock, which forks do not inherit and which the kernel releases at its death.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import signal
import socket
import threading
from typing import NoReturn

from ._channel import Channel
from ._process import SERIAL
from ._worker import Worker


def main(engine: str, *descriptors: str) -> NoReturn:
    bell, stops, memory, lifeline = inherited = [int(number) for number in descriptors]
    for descriptor in inherited:
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A crash is an expected answer here, and each core file would be as large as the models.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    worker = Worker(engine)
    threading.Thread(target=_follow_parent, args=(lifeline,), daemon=True).start()
    threading.Thread(target=_pass_on_stops, args=(stops, worker), daemon=True).start()
    channel = Channel(socket.socket(fileno=bell), open(memory, "r+b", buffering=0))  # noqa: SIM115
    with contextlib.suppress(ConnectionError):
        while True:
            channel.send(worker.handle(channel.receive(copy=False)), keep_last=True)
    os._exit(0)


def _pass_on_stops(descriptor: int, worker: Worker) -> None:
    with contextlib.suppress(ConnectionError), open(descriptor, "rb") as stops:
        while serial := stops.read(SERIAL.size):
            worker.stop(*SERIAL.unpack(serial))


def _follow_parent(lifeline: int) -> NoReturn:
    fcntl.lockf(lifeline, fcntl.LOCK_EX)
    # An orderly exit would wait for the engine, or abort in it.
    os._exit(0)
