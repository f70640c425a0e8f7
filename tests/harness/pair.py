"""Two proxies: a route named `app` on one leads to the service `app` on the other."""
from .client import connect
from .ports import allocate_address


class Pair:
    """client -> `address` -> `ingress` == link ==> `egress` -> `backend`.

    `backend` is an address or an object with an `address`. `route` and `service` add keys to those
    sections; `both`, `ingress` and `egress` add keys to [proxy]. `via(listen)` returns a FaultProxy
    that carries the link. With start=False the test starts the proxies.
    """

    def __init__(
        self,
        spawn_proxy,
        backend,
        transport="tcp",
        workers=1,
        *,
        route=None,
        service=None,
        both=None,
        ingress=None,
        egress=None,
        via=None,
        start=True
    ):
        self.backend, self.transport, self.workers = backend, transport, workers
        self._clients = []
        common = {"transport": transport, "workers": workers, **(both or {})}
        self.egress = spawn_proxy(
            "egress",
            {
                "proxy": {"listen": allocate_address(), **common, **(egress or {})},
                "service app": {"backend": getattr(backend, "address", backend), **(service or {})},
            },
            start=False,
        )
        self.fault_proxy = via(self.egress.listen) if via else None
        peer = self.fault_proxy.address if via else self.egress.listen
        self.ingress = spawn_proxy(
            "ingress",
            {
                "proxy": {**common, **(ingress or {})},
                "route app": {"listen": allocate_address(), "peer": peer, **(route or {})},
            },
            start=False,
        )
        self.address = self.ingress.config["route app"]["listen"]
        if start:
            self.start()

    def start(self, program=None):
        """Starts both proxies, with `program` if given, and waits until their links are up."""
        for proxy in (self.egress, self.ingress):
            proxy.program = program or proxy.program
            proxy.start()
        self.wait_until_up()

    def wait_until_up(self, transport=None):
        """Waits until each worker's link is up at both ends, on `transport` if given."""
        fields = {"transport": transport} if transport else {}
        self.ingress.wait_for_links(self.workers, state="up", **fields)
        self.egress.wait_for_links(self.workers, state="up", **fields)

    def connect(self):
        """Returns a client socket, which is closed when the test ends."""
        self._clients.append(connect(self.address))
        return self._clients[-1]

    def open_stream(self):
        """Returns the client and server sockets of a new stream. `backend` must be a Listener."""
        return self.connect(), self.backend.accept()

    def count_streams(self):
        """Returns the number of open streams of the route and of the service."""
        return self.ingress.get_route()["streams"], self.egress.get_service()["streams"]

    def assert_resets(self, expected):
        """Asserts that the route and the service both have the reset counters `expected`."""
        assert self.ingress.get_route()["resets"] == self.egress.get_service()["resets"] == expected

    def close(self):
        for sock in self._clients:
            sock.close()
