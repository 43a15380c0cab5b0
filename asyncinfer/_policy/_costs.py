"""Learns what an engine call costs, and from that how large a batch should be.

Cost is modelled against one number, the *work* of a call: how many input elements it has. All
shapes of a graph thus teach one curve, which is what makes learning quick. The curve has a point
for each doubling of work: the second quickest of the last few calls there, which shrugs off a slow
first run or a noisy moment, yet follows a lasting change.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from math import inf

# What scheduling adds to every call. It is why batches pay for the smallest models.
CALL_OVERHEAD = 200e-6
# What one more batch adds for a crowd, whose loop and workers then wait on each other more often.
BATCH_OVERHEAD = 500e-6
SAMPLES_KEPT = 6
SAMPLES_TO_TRUST = 3
# A larger batch has to beat a smaller one by this much: it makes its members wait longer.
WORTHWHILE_GAIN = 0.98
LARGEST_LEAP = 16
# One batch in so many tries a size that is hardly known, and one in so many a known neighbour.
EXPLORE_PERIOD = 3
REVISIT_PERIOD = 24
REVISITED = (2, 1 / 2, 4, 1 / 4)
# A smaller batch breaks up a crowd for several calls. It also needs fewer visits: if the present
# size gets dearer, that shows by itself. So smaller ones are tried in one cycle of so many.
SMALLER_PERIOD = 8


class CostCurve:
    """What calls have cost, against their work.

    Attributes:
        fixed_seconds: The part of a call's cost that does not grow with its work.
    """

    def __init__(self) -> None:
        self.fixed_seconds = 0.0
        self._best = -1.0, 0  # the last answer of `best_work`, while no point has moved
        self._samples: dict[int, deque[tuple[float, int]]] = {}  # (seconds per work, work)
        self._works: list[int] = []
        self._seconds: list[float] = []
        self.measured_at = -inf
        self.calls = 0
        self._turn = 0
        self._tries: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._works)

    def record(self, work: int, seconds: float, now: float) -> None:
        self.measured_at = now
        self.calls += 1
        octave = work.bit_length()
        index = bisect_left(self._works, 1 << (octave - 1))
        if is_new := octave not in self._samples:
            self._samples[octave] = deque(maxlen=SAMPLES_KEPT)
            self._works.insert(index, work)
            self._seconds.insert(index, seconds)
        samples = self._samples[octave]
        samples.append((max(seconds, 1e-7) / work, work))
        # Noise only ever adds time, so a quick sample is nearer the truth than the median is.
        rate, typical = sorted(samples)[(len(samples) - 1) // 3]
        if is_new or (typical, rate * typical) != (self._works[index], self._seconds[index]):
            self._works[index] = typical
            self._seconds[index] = rate * typical
            self.fixed_seconds = self._intercept()
            self._best = -1.0, 0

    def samples_near(self, work: int) -> int:
        return len(self._samples.get(work.bit_length(), ()))

    def _intercept(self) -> float:
        works, seconds = self._works, self._seconds
        if works[-1] < 1.5 * works[0]:
            return 0.0
        least = min(seconds)  # less work never truly costs more
        slope = (seconds[-1] - least) / (works[-1] - works[0])
        return max(least - slope * works[0], 0.0)

    def seconds(self, work: int) -> float:
        """The expected cost of a call; 0 while nothing is known."""
        works, seconds = self._works, self._seconds
        if not works:
            return 0.0
        above = bisect_left(works, work)
        if above < len(works) and works[above] == work:
            return seconds[above]
        if 0 < above < len(works):
            share = (work - works[above - 1]) / (works[above] - works[above - 1])
            return seconds[above - 1] + share * (seconds[above] - seconds[above - 1])
        nearest = 0 if above == 0 else -1
        fixed = min(self.fixed_seconds, seconds[nearest])
        return fixed + (seconds[nearest] - fixed) * work / works[nearest]

    def work_within(self, duration: float) -> int:
        """The most work that a call of this duration holds, as far as it is safe to guess."""
        works, seconds = self._works, self._seconds
        known_work, known_seconds = 0, self.fixed_seconds
        for index, (work, cost) in enumerate(zip(works, seconds, strict=True)):
            if cost > duration and min(seconds[index:]) > duration:
                share = max(duration - known_seconds, 0.0) / max(cost - known_seconds, 1e-9)
                return int(known_work + share * (work - known_work))
            known_work, known_seconds = work, cost
        fixed = min(self.fixed_seconds, known_seconds * (1 - 1 / LARGEST_LEAP))
        return int(known_work * (duration - fixed) / (known_seconds - fixed))

    def longest_work(self, duration: float) -> int:
        """`work_within`, stretched where a short call would be all fixed cost."""
        return self.work_within(max(duration, 2 * self.fixed_seconds))

    def best_work(self, duration: float) -> int:
        """The most work to put in a call: up to the size with the best rate so far."""
        if self._works and duration != self._best[0]:
            self._best = duration, self._work_at_best_rate(duration)
        return self._best[1]

    def _work_at_best_rate(self, duration: float) -> int:
        most = self.longest_work(duration)
        if len(self._works) == 1:
            return max(most, 2 * self._works[0])  # one point cannot tell fixed cost from the rest
        best, best_rate, largest = self._works[0], inf, 0
        for work, seconds in zip(self._works, self._seconds, strict=True):
            if work > most:
                break
            largest = work
            rate = (seconds + BATCH_OVERHEAD) / work
            if rate < best_rate * WORTHWHILE_GAIN:
                best, best_rate = work, rate
        return most if best >= largest else (1 << best.bit_length()) - 1

    def next_work(self, duration: float, least: int, waiting: int) -> int:
        """`best_work`, or now and then another size, to see whether that is still so."""
        best = self.best_work(duration)
        self._turn += 1
        if self._turn % EXPLORE_PERIOD or self.calls < 3 * EXPLORE_PERIOD:
            return best
        most = min(self.longest_work(duration), waiting)
        if self.seconds(most) < 2 * (self.fixed_seconds + CALL_OVERHEAD):
            return best  # while most of the cost is fixed, smaller can only be worse
        for octave in range(most.bit_length(), least.bit_length() - 1, -1):
            # Counting tries, not samples, ends the search for sizes that requests never add up to.
            if len(self._samples.get(octave, ())) < 2 and self._tries[octave] < SAMPLES_TO_TRUST:
                self._tries[octave] += 1
                return min((1 << octave) - 1, most)
        revisit, remainder = divmod(self._turn, REVISIT_PERIOD)
        cycle, step = divmod(revisit, len(REVISITED))
        if remainder or (REVISITED[step] < 1 and cycle > 1 and cycle % SMALLER_PERIOD):
            return best
        return min(int(min(best, waiting) * REVISITED[step]), most)
