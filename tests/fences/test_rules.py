"""Random graphs of runs, driven against a simple model of the rules.

The runtime lives on a trio loop in another thread, and after each move it must come to rest in
exactly the state that the model gives.
"""

import contextlib
import time

import anyio
import anyio.from_thread
import attrs
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import asyncinfer
from tests.loops import PATIENCE, doubler, row

picks = st.integers(0, 1000)


@attrs.define(eq=False)
class Node:
    fence: asyncinfer.Fence
    after: list = attrs.Factory(list)
    behind: list = attrs.Factory(list)
    is_run: bool = False
    fails: bool = False
    state: str = "pending"
    starts: int = 0
    settlements: int = 0


class Runs(RuleBasedStateMachine):
    @initialize(loop=st.sampled_from(["trio", "asyncio"]))
    def open(self, loop):
        self.nodes, self.lane_runs, self.early, self.closed = [], [], [], False
        self.stack = contextlib.ExitStack()
        self.portal = self.stack.enter_context(anyio.from_thread.start_blocking_portal(loop))
        self.tasks = self.stack.enter_context(
            self.portal.wrap_async_context_manager(self.portal.call(anyio.create_task_group))
        )
        fake = doubler(self.engine)
        self.runtime = self.stack.enter_context(asyncinfer.open_runtime(backends=[fake], threads=2))
        self.graph, self.lane = self.runtime.load_sync(fake.model), self.runtime.lane()
        self.expected_starts = set()

    def teardown(self):
        if hasattr(self, "stack"):
            self.stack.close()
            assert all(node.settlements == 1 for node in self.nodes if node.is_run)

    def engine(self, inputs):
        node = self.nodes[int(inputs["x"][0, 0])]
        node.starts += 1
        self.early += [other for other in node.after if other.fence.state != "signalled"]
        self.early += [other for other in node.behind if other.fence.state == "pending"]
        if node.fails:
            raise ValueError("on purpose")
        return {"y": inputs["x"]}

    def pending(self, is_run, pick):
        nodes = [node for node in self.nodes if node.is_run == is_run and node.state == "pending"]
        return nodes[pick % len(nodes)] if nodes else None

    @rule()
    def new_event(self):
        self.nodes.append(Node(asyncinfer.Event()))

    @precondition(lambda self: not self.closed)
    @rule(
        after=st.lists(picks, max_size=3),
        in_lane=st.booleans(),
        fails=st.sampled_from([0, 0, 0, 1]),
    )
    def submit(self, after, in_lane, fails):
        after = [self.nodes[pick % len(self.nodes)] for pick in after if self.nodes]
        node = Node(None, after, [*self.lane_runs] if in_lane else [], True, bool(fails))
        self.nodes.append(node)
        self.lane_runs += [node] * in_lane

        def count(_):
            node.settlements += 1

        def submit():
            node.fence = self.graph.submit(
                self.tasks,
                row(len(self.nodes) - 1),
                after=[other.fence for other in after],
                lane=self.lane if in_lane else None,
                propagate=False,
            )
            node.fence._subscribe(count)

        self.portal.call(submit)

    @rule(pick=picks, fails=st.sampled_from([False, False, True]))
    def settle_event(self, pick, fails):
        if node := self.pending(False, pick):
            node.state = "failed" if fails else "signalled"
            node.fence.fail(KeyError()) if fails else node.fence.signal()

    @rule(pick=picks)
    def cancel(self, pick):
        if node := self.pending(True, pick):
            node.state = "cancelled"
            node.fence.cancel()

    @precondition(lambda self: len(self.nodes) > 12)
    @rule()
    def close(self):
        self.closed = True
        self.runtime.close()
        while node := self.pending(True, 0):
            node.state = "failed"

    @invariant()
    def matches_the_model(self):
        for node in self.nodes:
            if not node.is_run or node.state != "pending":
                continue
            states = {other.state for other in node.after}
            if states & {"failed", "cancelled", "broken"}:
                node.state = "broken"
            elif "pending" not in states | {other.state for other in node.behind}:
                node.state = "failed" if node.fails else "signalled"
                self.expected_starts.add(node)

        def agrees(node):
            if node.state == "broken":
                return node.fence.state in ("failed", "cancelled")
            return node.fence.state == node.state

        give_up = time.monotonic() + PATIENCE
        while not all(map(agrees, self.nodes)):
            assert time.monotonic() < give_up, [(n.state, n.fence) for n in self.nodes]
            time.sleep(0.0005)
        assert not self.early
        assert all(node.starts == (node in self.expected_starts) for node in self.nodes)


TestRuns = Runs.TestCase
TestRuns.settings = settings(max_examples=80, stateful_step_count=40)
