"""What a caller and a remote worker say to each other, whatever carries it.

A worker serves one request at a time, so a crash or a kill costs one call and no other. A request
is `(serial, method, arguments)` and names a method of `Worker`; its reply is `(failure, result)`.
Beside either travels a list of values, which a transport may move in a faster way than the rest.
The only message out of turn is a request's serial number, which asks the worker to stop it.
"""

from __future__ import annotations

import abc
import enum
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from ... import _errors
from ..._errors import AsyncInferError
from ..._tensors import Value
from .._contract import BackendInfo, Call

# The head of a request or reply, and its values.
Message: TypeAlias = tuple[Any, Sequence[Value]]

# How often a waiting call looks up from the wait, to see whether its worker must be killed.
POLL_SECONDS = 0.05

# Errors that keep their type on the way back. Others may be of a class that the caller's process
# cannot or should not import.
_KEPT_ERRORS: dict[str, type[Exception]] = {
    name: kind
    for name, kind in {**vars(_errors), "FileNotFoundError": FileNotFoundError}.items()
    if isinstance(kind, type)
}


class Blame(enum.IntEnum):
    """How much a worker's death counts against the work that it had in hand."""

    # Never nothing: the out-of-memory killer strikes from outside too.
    KILLED = 1
    UNKNOWN = 2
    CRASHED = 3
    CERTAIN = 6


class WorkerLostError(Exception):
    """The worker is dead, or was killed for not answering."""

    def __init__(self, how: str, blame: Blame) -> None:
        super().__init__(how)
        self.blame = blame


class RemoteError(Exception):
    """Stands for an error that was raised in a worker, by its type's name and its message."""


@attrs.frozen
class Failure:
    """An error on its way from a worker, as plain text."""

    kind: str
    message: str
    cause: str | None

    @classmethod
    def of(cls, error: Exception, otherwise: type[AsyncInferError]) -> Failure:
        for kind in type(error).__mro__:
            if _KEPT_ERRORS.get(kind.__name__) is kind:
                cause = error.__cause__
                return cls(kind.__name__, str(error), None if cause is None else _named(cause))
        return cls(otherwise.__name__, _named(error), _named(error))

    def error(self) -> Exception:
        error = _KEPT_ERRORS[self.kind](self.message)
        error.__cause__ = None if self.cause is None else RemoteError(self.cause)
        return error


def _named(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@attrs.frozen
class Description:
    """What a worker says of its engine."""

    info: BackendInfo
    load_options: frozenset[str]
    run_options: frozenset[str]
    may_differ: bool


def map_leaves(value: Value, kind: type, convert: Callable[[Any], Any]) -> Value:
    """`value`, with everything of type `kind` in it, or in its lists and dicts, converted."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list):
        return [map_leaves(item, kind, convert) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, convert) for key, item in value.items()}
    return value


class Link(abc.ABC):
    """The caller's end of the line to one worker. One thread uses it at a time.

    Attributes:
        grace_seconds: How long a stopped request may go on before the worker is killed.
        ended: Whether the worker is gone.
    """

    grace_seconds: float

    def __init__(self) -> None:
        self.ended = False
        self._serial = 0

    def ask(
        self,
        method: str,
        *arguments: object,
        values: Sequence[Value] = (),
        call: Call | None = None,
        timeout: float = math.inf,
    ) -> Any:
        """Call a method of the worker, and raise what it raises, or `WorkerLostError`.

        The worker gets `values`, if any, as a last argument. A list that it returns comes back as
        values too.
        """
        self._serial += 1
        try:
            self._send(((self._serial, method, arguments), values))
            (failure, result), returned = self._await_reply(call or Call(), timeout)
        except BaseException:
            # Its reply could still come, and would be taken for that of the next request.
            self.end()
            raise
        if failure is not None:
            raise failure.error()
        return returned or result

    def _await_reply(self, call: Call, timeout: float) -> Message:
        call.on_stop(functools.partial(self._interrupt, self._serial))
        deadline = time.monotonic() + timeout
        while (reply := self._receive()) is None:
            now = time.monotonic()
            if now > deadline:
                how = "would not stop" if call.stopped else f"gave no answer in {timeout:g} s"
                raise WorkerLostError(how, Blame.CERTAIN)
            if call.stopped:
                deadline = min(deadline, now + self.grace_seconds)
        return reply

    def end(self) -> None:
        """Kill the worker and release what it had."""
        if not self.ended:
            self.ended = True
            self._kill()

    def shrink(self) -> None:  # noqa: B027
        """Give back the memory that the transport took for a large message."""

    @abc.abstractmethod
    def _send(self, request: Message) -> None: ...

    @abc.abstractmethod
    def _receive(self) -> Message | None:
        """The reply, with arrays that own their memory; None after at most `POLL_SECONDS`."""

    @abc.abstractmethod
    def _interrupt(self, serial: int) -> None:
        """Ask the worker to stop that request. From any thread, at any time, without blocking."""

    @abc.abstractmethod
    def _kill(self) -> None: ...
