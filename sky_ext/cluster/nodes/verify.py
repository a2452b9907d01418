"""Checks connected machines against the offer that was approved."""

from __future__ import annotations

from sky_ext import names, parallel, waiting
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.errors import FallsShort
from sky_ext.events import NodeProgress, Notice, Report, Step
from sky_ext.planner import verification
from sky_ext.planner.model import Choice, NodeFacts


def verify(nodes: Fleet, timeout: float, report: Report) -> None:
    """A cluster that may hold data is never rejected: it only waits for a late GPU driver."""
    rental = nodes.rental
    if rental.own_machines or (rental.claimed and not rental.offer.late_driver):
        return
    report(Step("Checking the machines against the offer"))
    choice = Choice(rental.offer, rental.request)

    def probe(rank: int) -> NodeFacts:
        for _ in waiting.poll(timeout, 1.0, 10.0):
            done = nodes.by_rank[rank].call("run", script=verification.PROBE, env={}, timeout=120)
            facts = verification.read_facts(done["output"])
            if not verification.driver_is_late(choice, facts):
                break
            report(NodeProgress(names.label(rank), "waiting for the GPU driver"))
        return facts

    def check(rank: int) -> list[str]:
        facts = probe(rank)
        if found := verification.shortfalls(choice, facts, rental.nodes[rank].hourly_cost):
            text = "; ".join(each.rstrip(".") for each in found)
            problem = f"The {names.label(rank)} node falls short: {text}."
            if not rental.claimed:
                raise FallsShort(problem)
            return [problem]
        return verification.warnings(choice, facts)

    warnings = parallel.map_all(check, nodes.by_rank)
    for text in dict.fromkeys(text for each in warnings for text in each):
        report(Notice(text, warning=True))
