"""Counts the primes below 100,000, with a share of the work on each node."""

import math
import socket
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

LIMIT = 100_000


@ray.remote
def count(first: int, last: int) -> tuple[str, int]:
    numbers = range(max(first, 2), last)
    primes = sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)
    return socket.gethostname(), primes


def main(address: str, expected: int) -> None:
    ray.init(address, _node_ip_address=address.partition(":")[0])
    deadline = time.monotonic() + 300
    while len(nodes := [node for node in ray.nodes() if node["Alive"]]) < expected:
        if time.monotonic() > deadline:
            sys.exit(f"only {len(nodes)} of {expected} nodes joined")
        time.sleep(0.5)
    shares = [
        count.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(LIMIT * index // expected, LIMIT * (index + 1) // expected)
        for index, node in enumerate(nodes)
    ]
    results = ray.get(shares)
    for host, primes in results:
        print(f"{host} counted {primes}")
    print(f"{sum(primes for _, primes in results)} primes in all")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
