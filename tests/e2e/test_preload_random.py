"""A random sequence of socket calls, forks, signals and proxy pauses gives the same transcript with
the preload library as without it. The steps are in tests/preload/random."""
import os
import re

import pytest

from harness import allocate_address
from test_preload_calls import MAX_ATTEMPTS, SIDES, make_preload_env, run_case
from test_preload_calls import require_built_program  # noqa: F401

FIRST_SEED = int(os.environ.get("PRELOAD_SEED", 0))
SEED_COUNT = int(os.environ.get("PRELOAD_SEEDS", 1 if "PRELOAD_SEED" in os.environ else 8))
RING_WRITES = re.compile(r"^(\d+) of (\d+) writes used rings\n", re.MULTILINE)
MIN_RING_SHARE = 0.05  # of all writes; a third is typical
TAIL_LINE_COUNT = 40


def run_sequence(pair, seed, env):
    """Returns the transcript, and the share of writes that bypassed the kernel's socket."""
    env = {**env, "PRELOAD_SEED": str(seed), "PRELOAD_SKIP": os.environ.get("PRELOAD_SKIP", "")}
    paused_proxy = pair.ingress if seed & 1 else pair.egress
    arguments = (pair.address, pair.backend, SIDES[0], paused_proxy.pid, env)
    status, transcript = run_case("random_sequence", *arguments)
    if status != 0:
        tail = "\n".join(transcript.splitlines()[-TAIL_LINE_COUNT:])
        pytest.fail(f"exit status {status} with {env} after:\n{tail}", pytrace=False)
    ring_write_count, write_count = map(int, RING_WRITES.search(transcript).groups())
    return RING_WRITES.sub("", transcript).splitlines(), ring_write_count / write_count


@pytest.mark.parametrize(
    "seed", range(FIRST_SEED, FIRST_SEED + SEED_COUNT), ids="PRELOAD_SEED={}".format
)
def test_random_sequence(make_pair, seed):
    pair = make_pair(allocate_address(), workers=2 if seed & 2 else 1)
    on_sockets, ring_share = run_sequence(pair, seed, {})
    assert ring_share == 0
    env = make_preload_env(SIDELANE_YIELD=("0", "1", "auto")[seed % 3])
    # A busy machine can stall rings, so a low share is retried. A difference never is.
    for _ in range(MAX_ATTEMPTS):
        on_rings, ring_share = run_sequence(pair, seed, env)
        assert on_rings == on_sockets
        if ring_share >= MIN_RING_SHARE:
            break
    print(f"{ring_share:.0%} of the writes used rings")
    assert ring_share >= MIN_RING_SHARE
    assert pair.ingress.get_route()["ring_bytes"] > 0
    assert pair.egress.get_service()["ring_bytes"] > 0
