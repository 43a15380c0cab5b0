import random
import statistics

import pytest

from asyncinfer._policy import Route
from tests.policy.simulation import SimulatedGraph, Simulation


def linear(fixed, each):
    return lambda work, way: fixed + each * work


def since(graph, time):
    return [call for call in graph.calls if call.started >= time]


def noisy(cost, seed=0):
    chance, first = random.Random(seed), iter([50])

    def disturbed(work, way):
        spike = 5 if chance.random() < 0.05 else 1
        return cost(work, way) * next(first, 1) * spike * chance.uniform(1, 1.1)

    return disturbed


@pytest.mark.parametrize("callers", [64, 200, 5000])
def test_sixty_four_workers_are_kept_busy(callers):
    simulation = Simulation(64)
    graph = SimulatedGraph(simulation, linear(0.002, 0.003))
    simulation.callers(callers, graph.bucket)
    simulation.run(2)
    assert sum(call.seconds for call in since(graph, 1)) > 0.95 * 64


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("cost", "best_rate"),
    [
        (linear(0.001, 0.00002), 2 * 128 / (0.001 + 0.00002 * 128)),  # the larger the better
        (lambda work, way: 0.007 * work**1.25, 2 / 0.007),  # best alone
        (lambda work, way: 0.001 + 0.0001 * work * (1 if work < 32 else 2), 2 * 31 / 0.0041),
    ],
)
def test_the_batch_size_is_learned_despite_noise_and_a_slow_first_run(cost, best_rate, seed):
    simulation = Simulation(2)
    graph = SimulatedGraph(simulation, noisy(cost, seed))
    simulation.callers(256, graph.bucket)
    simulation.run(2.5)
    calls = since(graph, 1)
    undisturbed = sum(cost(call.decision.work, None) for call in calls)
    assert 2 * sum(call.requests for call in calls) / undisturbed > 0.88 * best_rate


def test_a_change_in_cost_is_followed():
    simulation = Simulation(1)

    def cost(work, way):
        return 0.002 * work**1.5 if simulation.now < 2 else 0.002 + 0.00001 * work

    graph = SimulatedGraph(simulation, cost)
    simulation.callers(64, graph.bucket)
    simulation.run(4)
    assert statistics.median(call.requests for call in graph.calls if 1 < call.started < 2) == 1
    assert statistics.median(call.requests for call in since(graph, 3.5)) > 30


def test_near_lengths_are_grouped():
    simulation, chance = Simulation(2), random.Random(0)
    graph = SimulatedGraph(simulation, linear(0.002, 0.0002))
    simulation.callers(64, lambda: graph.bucket(round(chance.lognormvariate(2.6, 0.6)) + 1))
    simulation.run(5)
    useful = sum(ticket.bucket.work for ticket in simulation.answered(1))
    assert useful * 0.0002 > 0.8 * 2 * 4  # alone, or in order of arrival, it is about 0.6


def test_graphs_get_equal_time_and_none_starves():
    simulation = Simulation(2)
    graphs = [
        SimulatedGraph(simulation, linear(cost, 0), batches=False) for cost in (0.001, 0.02, 0.005)
    ]
    for graph, callers in zip(graphs, (1000, 10, 10), strict=True):
        simulation.callers(callers, graph.bucket)
    simulation.run(6)
    assert [sum(call.seconds for call in graph.calls) for graph in graphs] == pytest.approx(
        [4] * 3, 0.1
    )


def test_rare_shapes_and_low_priorities_do_not_starve():
    simulation = Simulation(2)
    graph = SimulatedGraph(simulation, linear(0.001, 0.0001))
    simulation.callers(500, graph.bucket)
    simulation.run(1)
    rare, humble = (
        simulation.send(graph.bucket(family="rare")),
        simulation.send(graph.bucket(priority=-9)),
    )
    simulation.run(3)
    assert rare.ended < 1.1
    assert humble.ended < 2


@pytest.mark.parametrize("rows", [1, 2000])
def test_an_urgent_caller_waits_for_about_one_short_call(rows):
    simulation = Simulation(2)
    flood = SimulatedGraph(simulation, linear(0.001, 0.001))
    small = SimulatedGraph(simulation, linear(0.0001, 0))
    simulation.callers(2000 // rows + 3, lambda: flood.bucket(rows=rows))
    simulation.run(10)
    urgent = []
    for tick in range(200):
        simulation.at(
            10 + tick * 0.037, lambda: urgent.append(simulation.send(small.bucket(priority=1)))
        )
    simulation.run(20)
    assert max(ticket.ended - ticket.arrived for ticket in urgent) < 0.06


@pytest.mark.parametrize("batches", [True, False])
def test_at_twice_capacity_most_of_capacity_is_answered_in_time(batches):
    simulation, chance = Simulation(2), random.Random(0)
    graph = SimulatedGraph(simulation, linear(0.002, 0.003), batches=batches)
    capacity, time = (2 * 16 / 0.05 if batches else 2 / 0.005), 0
    while time < 5:
        time += chance.expovariate(2 * capacity)
        simulation.at(time, lambda: simulation.send(graph.bucket(), allowed=0.15))
    simulation.run(5)
    assert len(simulation.answered(1)) > 0.93 * capacity * 4
    late = [t for t in simulation.tickets if t.deadline < t.ended < 5]
    assert len(late) < 0.01 * capacity * 5


def test_hopeless_work_is_not_started_yet_a_stale_estimate_is_corrected():
    simulation = Simulation(1)
    graph = SimulatedGraph(simulation, lambda *_: 0.1 if simulation.now < 1 else 0.001)
    simulation.callers(1, graph.bucket, until=0.9)
    simulation.run(1.1)
    calls = len(graph.calls)
    simulation.send(graph.bucket(), allowed=0.02)
    simulation.run(1.2)
    assert len(graph.calls) == calls
    for tick in range(200):
        simulation.at(1.2 + tick * 0.05, lambda: simulation.send(graph.bucket(), allowed=0.02))
    simulation.run(12)
    assert all(ticket.ended < ticket.deadline for ticket in simulation.tickets[-50:])


def test_a_batch_does_not_make_its_member_late():
    simulation = Simulation(1)
    graph = SimulatedGraph(simulation, linear(0.001, 0.001))
    simulation.callers(40, graph.bucket, until=1)
    simulation.run(2)
    simulation.send(graph.bucket())
    hurried = simulation.send(graph.bucket(), allowed=0.012)
    for _ in range(40):
        simulation.send(graph.bucket())
    simulation.run(3)
    assert hurried.ended < hurried.deadline


def test_a_lone_caller_gets_all_threads_and_a_crowd_one_each():
    simulation = Simulation(2)
    graph = SimulatedGraph(
        simulation, lambda work, way: work * (0.003 if way.wide else 0.005), wide=True
    )
    simulation.callers(1, graph.bucket)
    simulation.run(1)
    assert statistics.mean(call.decision.way.wide for call in graph.calls) > 0.9
    simulation.callers(1, graph.bucket)
    simulation.run(2)
    assert not any(call.decision.way.wide for call in since(graph, 1.1))


def lone_latency(threads, cost, rows, seconds):
    simulation = Simulation(threads)
    graph = SimulatedGraph(simulation, cost, wide=True)
    simulation.callers(1, lambda: graph.bucket(rows=rows))
    simulation.run(seconds)
    whole = [t for t in simulation.answered(seconds / 2) if not t.bucket.is_part]
    return statistics.mean(ticket.ended - ticket.arrived for ticket in whole)


@pytest.mark.parametrize("threads", [2, 8])
@pytest.mark.parametrize("fixed", [0, 0.03], ids=["all arithmetic", "mostly reading weights"])
def test_a_lone_request_of_many_rows_takes_the_quicker_of_parts_and_all_threads(threads, fixed):
    def cost(work, way):
        return (fixed + 0.001 * work) / (0.75 * threads if way.wide else 1)

    best = min((fixed + 0.016) / (0.75 * threads), fixed + 0.016 / threads)
    assert lone_latency(threads, cost, rows=16, seconds=8) < 1.15 * best


def test_the_parts_of_a_huge_request_end_together():
    latency = lone_latency(2, linear(0.001, 1e-5), rows=15_000, seconds=3)
    assert latency < 1.1 * 0.15 / 2


@pytest.mark.parametrize(("callers", "best"), [(1, "lean"), (256, "strong")])
def test_each_batch_size_goes_to_the_backend_that_is_best_for_it(callers, best):
    costs = {"lean": linear(0.0001, 0.00004), "strong": linear(0.0003, 0.00001)}
    simulation = Simulation(2)
    graph = SimulatedGraph(
        simulation, noisy(lambda work, way: costs[way.route.name](work, way)), routes=costs
    )
    simulation.callers(callers, graph.bucket)
    simulation.run(1.5)
    assert statistics.mean(call.decision.way.route.name == best for call in since(graph, 0.5)) > 0.9


@pytest.mark.parametrize(("cpu_seconds", "uses_cpu"), [(0.002, True), (1.0, False)])
def test_a_device_works_beside_the_cpu_unless_waiting_for_it_is_quicker(cpu_seconds, uses_cpu):
    simulation = Simulation(2)
    graph = SimulatedGraph(
        simulation,
        lambda work, way: 0.001 if way.route.slots else cpu_seconds,
        batches=False,
        routes=["cpu", Route("device", slots=2)],
    )
    simulation.callers(16, graph.bucket)
    simulation.run(5)
    calls = since(graph, 4)
    assert sum(bool(call.decision.way.route.slots) for call in calls) > 1900
    assert any(not call.decision.way.route.slots for call in calls) == uses_cpu


def test_a_request_is_not_divided_once_a_probe_has_refuted_the_proof():
    simulation = Simulation(threads=1)
    graph = SimulatedGraph(simulation, lambda work, _: 0.001 * work, batches=False)
    graph.placement.max_rows = 2
    simulation.send(graph.bucket(rows=10))
    simulation.run(until=1)
    assert [call.decision.work for call in graph.calls] == [10]


@pytest.mark.parametrize("each", [0.020, 0.0245, 0.0255, 0.030])
def test_a_quicker_backend_is_found_when_requests_are_near_the_longest_batch(each):
    simulation = Simulation(2)
    graph = SimulatedGraph(
        simulation,
        lambda work, way: work / 46080 * each * (0.75 if way.route.name == "quick" else 1),
        routes=["first", "quick"],
    )
    simulation.callers(16, lambda: graph.bucket(46080))
    simulation.run(4)
    routes = [c.decision.way.route.name for c in since(graph, 2) for _ in range(c.requests)]
    assert routes.count("quick") / len(routes) > 0.8
    assert (
        statistics.mean(call.decision.way.route.name == "quick" for call in since(graph, 2)) > 0.8
    )
