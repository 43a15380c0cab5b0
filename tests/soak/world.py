"""One runtime that lasts for the whole soak, and the rounds in which loops and threads share it."""

import contextlib
import faulthandler
import random
import threading
import time
from functools import partial

import anyio
import numpy as np
import psutil

from tests.loops import RUNNERS
from tests.models import silero
from tests.remote.helpers import children
from tests.soak import cases, episodes

TASKS_ON_A_LOOP = 4
SECONDS_BETWEEN_KILLS = 5
HUNG_AFTER = 60


class World:
    """The graphs and their cases.

    Attributes:
        served: Each subject with a graph that serves it, and how many callers may come at once.
    """

    def __init__(self, runtime, ledger, seed):
        self.runtime, self.ledger, self._chance = runtime, ledger, random.Random(seed)
        rng = np.random.default_rng(seed)
        self.subjects, self.speeches = cases.subjects(rng), cases.speeches(rng)
        self.models = {name: subject.model for name, subject in self.subjects.items()}
        self.models |= {"silero": silero(), "add": episodes.adder(1)}
        batching = {name: subject.batching for name, subject in self.subjects.items()}
        self.graphs = {
            name: runtime.load_sync(model, name=name, batching=batching.get(name, True))
            for name, model in self.models.items()
        }
        self.pipeline = episodes.classify_all(runtime, self.graphs)
        crowds = {"mlp": 48, "forest": 24, "minilm": 4, "ocr": 3}
        self.served = [(self.subjects[n], self.graphs[n], crowd) for n, crowd in crowds.items()]
        self._strangers = set(children())
        remote = runtime.load_sync(self.models["mlp"], backends="onnxruntime:process")
        self.served.append((self.subjects["mlp"], remote, 32))
        self._next_kill = 0

    def play_round(self, number, seconds):
        """Trio, another loop and two plain threads, side by side. False if something hung."""
        ends = time.monotonic() + seconds
        others = [name for name in RUNNERS if name != "trio"]
        jobs = [
            partial(RUNNERS[loop], partial(self._play_on_loop, self._fork(), ends))
            for loop in ("trio", others[number % len(others)])
        ]
        jobs += [partial(self._play_on_thread, self._fork(), ends) for _ in range(2)]
        threads = [threading.Thread(target=self._guarded, args=[job], daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        time.sleep(self._chance.random() * seconds)
        self._kill_a_worker()
        for thread in threads:
            thread.join(max(ends + HUNG_AFTER - time.monotonic(), 0))
        while not (quiet := self._is_quiet(threads)) and time.monotonic() < ends + HUNG_AFTER:
            time.sleep(0.01)
        if not quiet:
            self.ledger.fault("hung", self.runtime.statistics())
            faulthandler.dump_traceback()
        return quiet

    def _is_quiet(self, threads):
        now = self.runtime.statistics()
        return not (now.queued or now.running or now.waiting or any(t.is_alive() for t in threads))

    def _fork(self):
        return random.Random(self._chance.random())

    def _guarded(self, job):
        try:
            job()
        except BaseException as error:  # a stray cancellation, too
            self.ledger.fault("lost", repr(error))

    async def _play_on_loop(self, chance, ends):
        async def play():
            while time.monotonic() < ends:
                (episode,) = chance.choices([*episodes.WEIGHTS], [*episodes.WEIGHTS.values()])
                with self.ledger.no_errors():
                    await episode(self, chance)

        async with anyio.create_task_group() as tasks:
            for _ in range(TASKS_ON_A_LOOP):
                tasks.start_soon(play)

    def _play_on_thread(self, chance, ends):
        while time.monotonic() < ends:
            with self.ledger.no_errors():
                episodes.blocking_caller(self, chance)

    def _kill_a_worker(self):
        ours = [child for child in children() if child not in self._strangers]
        if ours and time.monotonic() > self._next_kill:
            self._next_kill = time.monotonic() + SECONDS_BETWEEN_KILLS
            with contextlib.suppress(psutil.NoSuchProcess):
                self._chance.choice(ours).kill()
                self.ledger.count("killed workers")
