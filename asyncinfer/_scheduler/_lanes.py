"""In-order queues of runs, built on fences."""

from __future__ import annotations

from ._fences import LOCK, Fence, FenceState


class Lane:
    """An in-order queue, like a device stream. Get one from `Runtime.lane`.

    Each run submitted with `lane=` starts only when everything before it has ended. A lane only
    orders: a failure does not stop the next run. To depend on success, use `after=`.
    """

    def __init__(self) -> None:
        self._tail = Fence.all()

    def wait_for(self, fence: Fence) -> None:
        """Hold back everything submitted from now on until `fence` is settled, in whatever way."""
        if not isinstance(fence, Fence):
            raise TypeError(f"expected an asyncinfer fence, got {fence!r}")
        self._append(fence)

    def fence(self) -> Fence:
        """A fence that is signalled when everything submitted so far has ended."""
        return self._tail

    async def synchronize(self) -> None:
        """Wait until everything submitted so far has ended."""
        await self._tail.wait()

    def _append(self, fence: Fence) -> Fence:
        """Put `fence` last, and return the fence of all that was before it."""
        tail = Fence()
        with LOCK:
            before, self._tail = self._tail, tail

        def signal(_: Fence) -> None:
            tail._settle(FenceState.SIGNALLED)

        # A run that is cancelled early must not let its successors pass its predecessors.
        before._subscribe(lambda _: fence._subscribe(signal))
        return before
