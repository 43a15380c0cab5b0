"""Runs the soak, prints its figures, and fails unless they are clean."""

import argparse
import faulthandler
import os
import sys
import time

import asyncinfer
import tests.conftest  # noqa: F401  (switches the engines' telemetry off)
from tests.soak.ledger import FAULTS, SLACK, Ledger, early_and_late, resources
from tests.soak.world import HUNG_AFTER, World

SWITCH_INTERVAL = 1e-5
FULL_SECONDS, FULL_REQUESTS = 600, 1_000_000
LONGEST_ROUND = 10
# Second sessions and the engines' arenas come with use, so these rounds are not sampled.
WARM_UP_ROUNDS = 6


def soak(ledger, seconds, seed):
    """The resources held after each round that follows the warm-up."""
    samples, round_seconds = [], min(seconds / 8, LONGEST_ROUND)
    with asyncinfer.open_runtime() as runtime:
        world = World(runtime, ledger, seed)
        sys.setswitchinterval(SWITCH_INTERVAL)
        ends = time.monotonic() + seconds + WARM_UP_ROUNDS * round_seconds
        while time.monotonic() < ends or len(samples) < WARM_UP_ROUNDS + 4:
            # For a hang that keeps the GIL, or one in the closing.
            faulthandler.dump_traceback_later(LONGEST_ROUND + 2 * HUNG_AFTER, exit=True)
            if not world.play_round(len(samples), round_seconds):
                print_counts(ledger)
                os._exit(1)  # closing would hang as well
            samples.append(resources())
        # Answers would stay right if a cancelled probe switched batching off, but prove less.
        assert all(graph.batching.enabled for graph in world.graphs.values()), world.graphs
    faulthandler.cancel_dump_traceback_later()
    return samples[WARM_UP_ROUNDS:]


def print_counts(ledger):
    counts = dict.fromkeys(FAULTS, 0) | dict(sorted(ledger.counts.items()))
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    print(f"{ledger.requests:,} requests: {listed}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=FULL_SECONDS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    ledger = Ledger()
    samples = soak(ledger, arguments.seconds, arguments.seed)
    print_counts(ledger)
    problems = [f"requests were {fault}" for fault in FAULTS if ledger.counts[fault]]
    for name, slack in SLACK.items():
        early, late = early_and_late(samples, name)
        print(f"{name}: {early:,.0f} early, {late:,.0f} late")
        if late > early + slack:
            problems.append(f"{name} grew")
    if arguments.seconds >= FULL_SECONDS and ledger.requests < FULL_REQUESTS:
        problems.append(f"fewer than {FULL_REQUESTS:,} requests")
    if problems:
        sys.exit(f"FAILED with seed {arguments.seed}: {'; '.join(problems)}")


if __name__ == "__main__":
    main()
