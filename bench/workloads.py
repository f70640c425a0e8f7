"""The workloads. Each takes a chain and a duration, and returns the measurements of one round.
Configurations are compared by the first measurement."""
import contextlib
import json
import re
import signal
import time
from typing import Any, Callable, Iterator, NamedTuple

import backends
from configurations import ProxyChain, Traffic
from host import HostError, wait_until
from topologies import allocate_port, run_server

Measurements = dict[str, float]
Measure = Callable[[ProxyChain, float], Measurements]

CPU_METRIC = "proxy CPU us/request"


def run_client(chain: ProxyChain, command: str) -> tuple[str, float]:
    """Returns the output of `command` and the CPU seconds that the proxies used meanwhile."""
    before = chain.get_cpu_seconds()
    output = chain.topology.client.run(chain.wrap_client_command(command))
    return output, chain.get_cpu_seconds() - before


def parse_number(pattern: str, output: str) -> float:
    match = re.search(pattern, output, re.MULTILINE)
    if not match:
        raise HostError(f"the load generator's output lacks `{pattern}`:\n{output}")
    return float(match[1])


def run_load_generator(
    chain: ProxyChain, mode: str, seconds: float, connections: int
) -> dict[str, Any]:
    output, cpu = run_client(
        chain,
        f"{chain.topology.bin_directory}/bench-load {mode} {chain.address} {seconds} {connections}",
    )
    return {**json.loads(output), "cpu": cpu}


def calibrate_count(run_requests: Callable[[ProxyChain, int], Measurements]) -> Measure:
    """Derives the request count of `run_requests` from the duration and the previous rate."""
    rates: dict[tuple[str, str], float] = {}

    def measure_for_duration(chain: ProxyChain, seconds: float) -> Measurements:
        key = chain.topology.client.directory, chain.config.label
        if key not in rates:
            rates[key] = next(iter(run_requests(chain, 10000).values()))
        measurements = run_requests(chain, max(int(rates[key] * seconds), 1000))
        rates[key] = next(iter(measurements.values()))
        return measurements

    return measure_for_duration


def round_to_seconds(seconds: float) -> int:
    """Rounds `seconds` for programs that accept only integers."""
    return max(1, round(seconds))


@contextlib.contextmanager
def open_idle_connections(chain: ProxyChain, connections: int) -> Iterator[None]:
    client, log = chain.topology.client, f"hold{allocate_port()}.log"
    command = f"{chain.topology.bin_directory}/bench-load hold {chain.address} 600 {connections}"
    pid = client.start(f"prlimit --nofile=20000 {chain.wrap_client_command(command)}", log)
    try:
        wait_until(lambda: "holding" in client.read(log), f"{connections} connections")
        yield
    finally:
        client.stop(pid, signal.SIGKILL)


def measure_requests(chain: ProxyChain, seconds: float) -> Measurements:
    result = run_load_generator(chain, "requests", seconds, 64)
    measurements = {
        "requests/s": result["requests"] / result["seconds"],
        CPU_METRIC: result["cpu"] * 1e6 / result["requests"],
    }
    posted = sum(
        link["work_requests"]
        for hop in chain.hops
        if hop.admin
        for link in hop.host.get_status(hop.admin)["links"]
    )
    if posted:
        measurements["work requests/request"] = posted / result["requests"]
    return measurements


def measure_latency(chain: ProxyChain, seconds: float) -> Measurements:
    result = run_load_generator(chain, "requests", seconds, 1)
    return {
        "requests/s": result["requests"] / result["seconds"],
        "median us": result["p50_ns"] / 1000,
    }


def measure_connects(chain: ProxyChain, seconds: float) -> Measurements:
    result = run_load_generator(chain, "connects", seconds, 16)
    return {"connections/s": result["requests"] / result["seconds"]}


def measure_bulk(chain: ProxyChain, seconds: float) -> Measurements:
    result = run_load_generator(chain, "bulk", seconds, 0)
    return {"MiB/s": result["bulk_bytes"] / result["seconds"] / 2**20}


def measure_mixed(chain: ProxyChain, seconds: float) -> Measurements:
    result = run_load_generator(chain, "bulk", seconds, 4)
    return {
        "p99 us": result["p99_ns"] / 1000,
        "MiB/s beside them": result["bulk_bytes"] / result["seconds"] / 2**20,
    }


def make_redis_measure(command: str) -> Measure:
    def run_requests(chain: ProxyChain, count: int) -> Measurements:
        server = "-h {} -p {}".format(*chain.address.split(":"))
        # The key that GET reads.
        chain.topology.client.run(f"redis-cli {server} set key:__rand_int__ xxx")
        output, cpu = run_client(
            chain, f"redis-benchmark {server} -c 50 -n {count} -t {command} --csv"
        )
        return {
            "requests/s": parse_number(rf'^"{command}","([\d.]+)"', output),
            CPU_METRIC: cpu * 1e6 / count,
        }

    return calibrate_count(run_requests)


def measure_memcached(chain: ProxyChain, seconds: float) -> Measurements:
    output, cpu = run_client(
        chain,
        f"memcaslap -s {chain.address} -T 1 -c 50 -w 1k -X 64 -v 1 -t {round_to_seconds(seconds)}s",
    )
    parse_number(r"^verify_failed: (0)$", output)
    count = parse_number(r"Ops: (\d+)", output)
    parse_number(r"^cmd_get: ([1-9]\d*)", output)
    return {"requests/s": parse_number(r"TPS: (\d+)", output), CPU_METRIC: cpu * 1e6 / count}


def measure_wrk(chain: ProxyChain, seconds: float) -> Measurements:
    output, cpu = run_client(
        chain, f"wrk -t 1 -c 32 -d {round_to_seconds(seconds)} http://{chain.address}/page"
    )
    if "Socket errors" in output or "Non-2xx" in output:
        raise HostError(f"requests failed:\n{output}")
    count = parse_number(r"([1-9]\d*) requests in", output)
    return {
        "requests/s": parse_number(r"Requests/sec: *([\d.]+)", output),
        CPU_METRIC: cpu * 1e6 / count,
    }


def measure_pgbench(chain: ProxyChain, seconds: float) -> Measurements:
    server = "-h {} -p {} -U postgres".format(*chain.address.split(":"))
    program = backends.find_postgres_directory() / "pgbench"
    output, cpu = run_client(
        chain, f"{program} {server} -n -S -c 8 -T {round_to_seconds(seconds)} postgres"
    )
    count = parse_number(r"actually processed: (\d+)", output)
    return {"requests/s": parse_number(r"^tps = ([\d.]+)", output), CPU_METRIC: cpu * 1e6 / count}


def make_h2load_measure(connections: int, streams: int) -> Measure:
    def run_requests(chain: ProxyChain, count: int) -> Measurements:
        output, cpu = run_client(
            chain, f"h2load -c{connections} -m{streams} -n{count} http://{chain.address}/index.html"
        )
        parse_number(rf" ({count}) succeeded", output)
        parse_number(rf"\(({backends.CALL_BYTES * count})\) data", output)
        return {
            "calls/s": parse_number(r"finished in .*, ([\d.]+) req/s", output),
            CPU_METRIC: cpu * 1e6 / count,
        }

    return calibrate_count(run_requests)


def make_grpc_measure(mode: str, calls: int, message_bytes: int, uses_tls: bool = False) -> Measure:
    def measure_calls(chain: ProxyChain, seconds: float) -> Measurements:
        program = backends.get_grpc_program(chain.topology)
        pem = f"{chain.topology.client.directory}/{backends.TLS_FILE}" * uses_tls
        output, cpu = run_client(
            chain, f"{program} {mode} {chain.address} {seconds} {calls} {message_bytes} {pem}"
        )
        result = json.loads(output.splitlines()[-1])
        return {
            "calls/s": result["calls"] / result["seconds"],
            CPU_METRIC: cpu * 1e6 / result["calls_with_warmup"],
        }

    return measure_calls


def measure_grpcio(chain: ProxyChain, seconds: float) -> Measurements:
    output, cpu = run_client(chain, f"{backends.GRPC_ECHO} call {chain.address} {seconds}")
    count = parse_number(r'"calls": (\d+)', output)
    return {
        "calls/s": count / parse_number(r'"seconds": ([\d.]+)', output),
        CPU_METRIC: cpu * 1e6 / count,
    }


def measure_idle(chain: ProxyChain, seconds: float) -> Measurements:
    if not chain.hops:
        raise HostError("the idle workload needs a configuration with proxies")
    before = [hop.get_cpu_seconds() for hop in chain.hops]
    time.sleep(4 * seconds)
    cpu = max(hop.get_cpu_seconds() - start for hop, start in zip(chain.hops, before))
    resident = [hop.get_resident_bytes() for hop in chain.hops]
    with open_idle_connections(chain, 5000):
        growth = max(hop.get_resident_bytes() - start for hop, start in zip(chain.hops, resident))
    return {
        "resident MiB": max(resident) / 2**20,
        "% of a core": 100 * cpu / (4 * seconds),
        "bytes/idle stream": growth / 5000,
    }


def measure_many_connections(chain: ProxyChain, seconds: float) -> Measurements:
    if not chain.hops:
        raise HostError("this workload needs a configuration with proxies")
    with open_idle_connections(chain, 500 - 64):
        few = measure_requests(chain, seconds)[CPU_METRIC]
        with open_idle_connections(chain, 4500):
            return {"CPU at 5,000 over 500": measure_requests(chain, seconds)[CPU_METRIC] / few}


def measure_rate_limit(chain: ProxyChain, seconds: float) -> Measurements:
    return {"share of the limit": measure_bulk(chain, 6 * seconds)["MiB/s"] / 10}


def measure_ib_send_bw(chain: ProxyChain, seconds: float) -> Measurements:
    """Measures the device's own bandwidth at the port's MTU, without a proxy or a socket."""
    topology, port = chain.topology, allocate_port()
    if topology.emulated:
        # Polling would starve Soft-RoCE on a guest's only core, and --events needs --iters. Among
        # sizes of 64 KiB to 4 MiB and depths of 2 to 128, four messages of 1 MiB are fastest.
        options = f"--events --tx-depth 4 --iters {32 * round_to_seconds(seconds)}"
    else:
        options = f"--duration {max(round_to_seconds(seconds), 4)}"
    command = f"ib_send_bw --CPU-freq --noPeak --size {2**20} {options} --port {port}"
    with run_server(topology.server, command, f":{port}"):
        output = topology.client.run(f"{command} {topology.server.address}")
    return {"MiB/s": parse_number(rf"^ *{2**20} +\d+ +\S+ +(?!0\.00)(\S+)", output)}


class Workload(NamedTuple):
    title: str
    measure: Measure
    traffic: Traffic = Traffic(backends.start_echo)
    rounds_fraction: float = 1
    uses_rings: bool = True  # its connections have enough traffic to attach rings


GRPC = Traffic(backends.start_grpc, http2=True)
H2LOAD = Traffic(backends.start_nghttpd, http2=True)

WORKLOADS = {
    "redis-get": Workload(
        "Redis GET, 50 connections", make_redis_measure("GET"), Traffic(backends.start_redis)
    ),
    "redis-set": Workload(
        "Redis SET, 50 connections", make_redis_measure("SET"), Traffic(backends.start_redis)
    ),
    "memcached": Workload(
        "memcached, 50 connections", measure_memcached, Traffic(backends.start_memcached)
    ),
    "requests": Workload("64 connections, 64-byte requests", measure_requests),
    "nginx": Workload(
        "nginx, 1 KiB pages, 32 connections", measure_wrk, Traffic(backends.start_nginx)
    ),
    "pgbench": Workload(
        "pgbench -S, 8 connections", measure_pgbench, Traffic(backends.start_postgres)
    ),
    "grpc-small": Workload("gRPC, 32 calls of 100 B", make_grpc_measure("unary", 32, 100), GRPC),
    "grpc-one": Workload("gRPC, one call of 100 B", make_grpc_measure("unary", 1, 100), GRPC),
    "grpc-16k": Workload("gRPC, 32 calls of 16 KiB", make_grpc_measure("unary", 32, 2**14), GRPC),
    "grpc-1m": Workload("gRPC, 4 calls of 1 MiB", make_grpc_measure("unary", 4, 2**20), GRPC),
    "grpc-16m": Workload("gRPC, 2 calls of 16 MiB", make_grpc_measure("unary", 2, 2**24), GRPC),
    "grpc-stream": Workload(
        "gRPC, 32 streaming calls, 100 B messages", make_grpc_measure("stream", 32, 100), GRPC
    ),
    "grpc-traced": Workload(
        "gRPC, 32 calls with a unique traceparent", make_grpc_measure("traced", 32, 100), GRPC
    ),
    "grpc-tls": Workload(
        "gRPC with TLS end to end, 32 calls",
        make_grpc_measure("unary", 32, 100, uses_tls=True),
        Traffic(backends.start_grpc_with_tls),
    ),
    "http2": Workload("h2load, 8 connections × 16", make_h2load_measure(8, 16), H2LOAD),
    "http2-wide": Workload("h2load, 64 connections × 2", make_h2load_measure(64, 2), H2LOAD),
    "grpc": Workload(
        "gRPC calls with Python's grpcio",
        measure_grpcio,
        Traffic(backends.start_grpcio, http2=True),
    ),
    "bulk": Workload("One bulk stream", measure_bulk, Traffic(backends.start_echo, bulk=True)),
    "latency": Workload("One connection", measure_latency),
    "connects": Workload(
        "One request a connection, 16 at a time", measure_connects, uses_rings=False
    ),
    "mixed": Workload("Small requests beside a bulk stream", measure_mixed),
    "idle": Workload(
        "Idle: the larger of the two proxies", measure_idle, rounds_fraction=0.2, uses_rings=False
    ),
    "many-connections": Workload(
        "64 active among many open connections", measure_many_connections, rounds_fraction=0.4
    ),
    "limit": Workload(
        "A route with rate_limit = 10M",
        measure_rate_limit,
        Traffic(backends.start_echo, rate_limit="10M"),
        rounds_fraction=0.2,
    ),
}
