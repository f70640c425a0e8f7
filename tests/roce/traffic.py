"""Traffic generator for a guest: `serve PORT`, `transfer PORT BYTES`, `tick PORT SECONDS`,
`parallel PORT CONNECTIONS BYTES`, or `load PORT STOP_FILE BULK_INTERVAL`.

The server echoes. Each client prints one line of JSON, and fails unless the received bytes have the
same SHA-256 as the sent bytes.
"""
import hashlib
import json
import os
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

BLOCK_SIZE = 128 * 1024
TICK_SECONDS = 0.05
PARALLEL_CHUNK_SIZE = 10000
RANDOM_BYTES = random.Random(0).randbytes(2 * BLOCK_SIZE)


def run_echo_server(port):
    def serve_echo(sock):
        with sock:
            while data := sock.recv(BLOCK_SIZE):
                sock.sendall(data)

    listener = socket.create_server(("127.0.0.1", port))
    while True:
        threading.Thread(target=serve_echo, args=[listener.accept()[0]], daemon=True).start()


def check_stream(port, sizes, seed, interval=0):
    """Sends blocks of `sizes` while it reads. Returns (bytes, longest gap between reads)."""
    rng, sent, received = random.Random(seed), hashlib.sha256(), hashlib.sha256()

    def send_blocks():
        for size in sizes:
            start = rng.randrange(BLOCK_SIZE)
            sent.update(RANDOM_BYTES[start : start + size])
            sock.sendall(RANDOM_BYTES[start : start + size])
            time.sleep(interval)
        sock.shutdown(socket.SHUT_WR)

    with socket.create_connection(("127.0.0.1", port), 60) as sock, ThreadPoolExecutor(1) as pool:
        sending, total, max_gap, last_time = pool.submit(send_blocks), 0, 0, time.monotonic()
        while data := sock.recv(BLOCK_SIZE):
            received.update(data)
            total += len(data)
            max_gap, last_time = max(max_gap, time.monotonic() - last_time), time.monotonic()
        sending.result()
    assert sent.digest() == received.digest(), "the hashes differ"
    return total, max_gap


def check_parallel_streams(port, count, size):
    """Opens `count` connections and checks the echo of `size` distinct bytes on each."""
    sockets = [socket.create_connection(("127.0.0.1", port), 60) for _ in range(count)]
    for start in range(0, size, PARALLEL_CHUNK_SIZE):
        chunks = [
            RANDOM_BYTES[start + index : start + index + PARALLEL_CHUNK_SIZE]
            for index in range(count)
        ]
        for sock, chunk in zip(sockets, chunks):
            sock.sendall(chunk)
        for sock, chunk in zip(sockets, chunks):
            assert sock.makefile("rb").read(len(chunk)) == chunk, "the bytes differ"
    return [(size, 0)] * count


def run_load(port, stop_file, bulk_interval):
    def generate_sizes(max_size):
        rng = random.Random(max_size)
        while not os.path.exists(stop_file):
            yield rng.randint(1, max_size)

    def run_stream(max_size):
        return check_stream(
            port,
            generate_sizes(max_size),
            max_size,
            bulk_interval if max_size == BLOCK_SIZE else 0.03,
        )

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run_stream, [100, 10000, BLOCK_SIZE]))


if __name__ == "__main__":
    action, port, *arguments = sys.argv[1:]
    if action == "serve":
        run_echo_server(int(port))
    if action == "transfer":
        block_count, remainder = divmod(int(arguments[0]), BLOCK_SIZE)
        results = [check_stream(int(port), [BLOCK_SIZE] * block_count + [remainder], 1)]
    elif action == "parallel":
        results = check_parallel_streams(int(port), *map(int, arguments))
    elif action == "tick":
        results = [
            check_stream(
                int(port), [100] * int(float(arguments[0]) / TICK_SECONDS), 1, TICK_SECONDS
            )
        ]
    else:
        results = run_load(int(port), arguments[0], float(arguments[1]))
    print(
        json.dumps(
            {
                "bytes": sum(total for total, _ in results),
                "max_gap_seconds": max(max_gap for _, max_gap in results),
            }
        )
    )
