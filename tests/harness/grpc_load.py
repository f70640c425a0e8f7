"""Background gRPC load."""
import contextlib
import queue
import random

import grpc

from .grpc_service import GrpcClient
from .load import Load
from .wait import TIMEOUT


class GrpcLoad(Load):
    """Each thread keeps one streaming call to a GrpcServer open, and makes a unary call during each
    of its round trips. Every reply is checked."""

    def _run_stream(self, index):
        try:
            with contextlib.closing(GrpcClient(self.address)) as client:
                client.check_all_call_types(TIMEOUT)
                self._run_streaming_call(client, index)
        except (grpc.RpcError, StopIteration, AssertionError) as error:
            self._errors.append(error)

    def _run_streaming_call(self, client, index):
        rng, requests = random.Random(index), queue.SimpleQueue()
        replies = client.chat(iter(requests.get, None), timeout=4 * TIMEOUT)
        try:
            while not self._stop.is_set():
                data = rng.randbytes(rng.randint(1, self._max_block_size))
                requests.put(data)
                assert client.echo(data, timeout=TIMEOUT) == data
                assert next(replies) == data
                self._round_counts[index] += 1
        finally:
            requests.put(None)
        assert list(replies) == []
