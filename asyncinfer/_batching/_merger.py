"""Answers many requests from one engine call, once a probe has shown that it may.

A probe runs real requests both alone and merged, and compares. Its callers get the answers from
the runs alone, so no answer ever comes from a kind of batch that has not been checked.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

from .._errors import BatchingError, RunError
from .._tensors import Value
from .._values import close_enough
from ._plan import Plan
from ._rows import Group, Uncut, join_parts, merge, padded_lengths, row_count
from ._trimming import Trim, learn_trim

Engine: TypeAlias = Callable[[dict[str, Value]], list[Value]]
Result: TypeAlias = dict[str, Value]

PROBE_REQUESTS = 4
PROBES_WITHOUT_PROOF = 3
# A merged call may fail by chance where the same requests succeed alone; twice is not chance.
FAILURES_TO_REFUTE = 2
TRIMS_REMEMBERED = 1024


class _RefutedError(Exception):
    pass


class Merger:
    """What has been learned about merging one model's requests. Workers share it.

    Attributes:
        refutation: Why requests must no longer be merged, once a probe has shown it.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.refutation: str | None = None
        exact = plan.declaration.exact
        probes = 0 if not exact else 1 if plan.proved else PROBES_WITHOUT_PROOF
        self._probes_due = dict.fromkeys(plan.layout.outputs, probes)
        self._probed = not probes
        self._failures = 0
        self._trims: dict[tuple[Hashable, str], Trim] = {}

    @property
    def max_requests(self) -> int:
        return 1 if self.refutation else 1024 if self._probed else PROBE_REQUESTS

    def trusts(self, outputs: Sequence[str]) -> bool:
        """Whether a probe has confirmed that these outputs can come from a merged call."""
        return not self.refutation and not any(map(self._probes_due.get, outputs))

    def run(
        self, groups: Sequence[Group], outputs: Sequence[str], engine: Engine
    ) -> list[Result] | Uncut:
        """Each request's result: still uncut, if they came from just one call of `engine`."""
        lengths = [form.lengths for form, _ in groups] if len(groups) > 1 else []
        padded = len(set(lengths)) > 1
        trims = self._known_trims(groups, outputs, lengths) if padded else {}
        if trims is not None and self.trusts(outputs):
            values = engine(merge(self.plan, groups))
            try:
                return self.split(groups, outputs, values, trims)
            except _RefutedError:
                pass  # these shapes are new: the probe learns them, or says what is wrong
        return self._probe(groups, outputs, engine, padded)

    def _known_trims(
        self, groups: Sequence[Group], outputs: Sequence[str], lengths: list[tuple[int, ...]]
    ) -> dict[str, Trim] | None:
        trims = {}
        for name in outputs:
            trim = self._trims.get((groups[0][0].family, name))
            if trim is None or not trim.covers(lengths):
                return None
            trims[name] = trim
        return trims

    def split(
        self,
        groups: Sequence[Group],
        outputs: Sequence[str],
        values: list[Value],
        trims: dict[str, Trim],
    ) -> Uncut:
        rows = count = 0
        for form, requests in groups:
            rows, count = rows + form.rows * len(requests), count + len(requests)
        columns = {}
        for name, value in zip(outputs, values, strict=True):
            axis, trim = self.plan.layout.outputs[name], trims.get(name)
            if axis is not None and row_count(value, axis) != rows:
                raise _RefutedError(f"output {name!r} does not have its {rows} rows on axis {axis}")
            if trim is not None and not trim.fits(value, axis, padded_lengths(groups)):
                raise _RefutedError(_cannot_trim(name))
            columns[name] = value, axis, trim.axes if trim else {}
        return Uncut(groups, count, columns)

    def _probe(
        self, groups: Sequence[Group], outputs: Sequence[str], engine: Engine, padded: bool
    ) -> list[Result]:
        # Copies, since a caller who leaves a merged call is free to change its arrays.
        groups = [
            (form, [tuple(value.copy() for value in values) for values in requests])
            for form, requests in groups
        ]
        requests = [
            {**dict(zip(form.names, values, strict=True)), **form.shared}
            for form, alike in groups
            for values in alike
        ]
        alone = [dict(zip(outputs, engine(feeds), strict=True)) for feeds in requests]
        if self.refutation:
            return alone
        try:
            trims = self._learn_trims(groups, outputs, alone) if padded else {}
            merged = self._try(groups, engine, requests[0])
            self._compare(alone, self.split(groups, outputs, merged, trims).cut())
        except RunError:
            return alone
        except _RefutedError as refutation:
            self.refutation = f"the probe found that {refutation}"
            if padded or not self.plan.proved:
                raise BatchingError(
                    f"{self.plan.signature.model}: the Batching declaration does not hold: "
                    f"{refutation}"
                ) from refutation.__cause__
            return alone
        if len(self._trims) > TRIMS_REMEMBERED:
            self._trims = {}
        self._trims.update({(groups[0][0].family, name): trim for name, trim in trims.items()})
        # Equal rows agree even when they are coupled.
        if self.plan.proved or _any_differ(requests):
            self._count_probe(outputs)
        return alone

    def probe_parts(self, whole: Result, parts: list[Result], rows: int) -> None:
        """Count one request's answer, and those to its slices, as a probe."""
        try:
            self._compare([whole], [join_parts(self.plan, parts, rows)])
        except (_RefutedError, RunError, ValueError) as refutation:
            self.refutation = f"the probe found that {refutation}"
        else:
            self._count_probe([*whole])

    def _count_probe(self, outputs: Sequence[str]) -> None:
        for name in outputs:
            self._probes_due[name] = max(self._probes_due[name] - 1, 0)
        self._probed |= not any(map(self._probes_due.get, outputs))

    def _try(
        self, groups: Sequence[Group], engine: Engine, single: dict[str, Value]
    ) -> list[Value]:
        try:
            return engine(merge(self.plan, groups))
        except RunError as error:
            engine(single)  # this raises too if the batch was stopped, which refutes nothing
            self._failures += 1
            if self._failures < FAILURES_TO_REFUTE and self.plan.proved:
                raise
            raise _RefutedError(f"requests that run alone fail together ({error})") from error

    def _learn_trims(
        self, groups: Sequence[Group], outputs: Sequence[str], alone: list[Result]
    ) -> dict[str, Trim]:
        lengths = [form.lengths for form, requests in groups for _ in requests]
        trims = {}
        for name in outputs:
            trim = learn_trim(
                self.plan.signature.output(name),
                self.plan.layout.outputs[name],
                [result[name] for result in alone],
                lengths,
                self._trims.get((groups[0][0].family, name)),
            )
            if trim is None:
                raise _RefutedError(_cannot_trim(name))
            trims[name] = trim
        return trims

    def _compare(self, alone: list[Result], together: Iterable[Result]) -> None:
        if not self.plan.declaration.exact:
            return
        for expected, actual in zip(alone, together, strict=True):
            for name, value in expected.items():
                if not close_enough(value, actual[name]):
                    raise _RefutedError(f"output {name!r} changes with the rest of its batch")


def _cannot_trim(name: str) -> str:
    return f"output {name!r} cannot be trimmed: it grows with the padding, but not one for one"


def _any_differ(requests: list[dict[str, Value]]) -> bool:
    return not all(
        close_enough(value, other[name])
        for other in requests
        for name, value in requests[0].items()
    )
