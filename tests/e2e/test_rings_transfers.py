"""Sockets that are passed or inherited get rings once only one process has them open."""
import sys

import pytest

from harness import allocate_address, require_program, wait_until
from harness.application import Daemon, run_and_get_output
from harness.ports import get_port
from harness.rings import EXEC_PREFIX, ROUND_TRIPS_TO_ATTACH, check_round_trip

NODE_CLUSTER = """
const cluster = require("cluster");
if (cluster.isPrimary)
    cluster.fork();
else
    require("net")
        .createServer((socket) => socket.on("error", () => {}).pipe(socket))
        .listen(Number(process.argv[2]), "127.0.0.1");
"""

# Runs a command before it echoes each "!", and keeps its connection.
JAVA_SERVER = """
public class Server {
    public static void main(String[] arguments) throws Exception {
        var host = java.net.InetAddress.getLoopbackAddress();
        var listener = new java.net.ServerSocket(Integer.parseInt(arguments[0]), 8, host);
        while (true) {
            try (var socket = listener.accept()) {
                for (int value; (value = socket.getInputStream().read()) >= 0; ) {
                    if (value == '!')
                        new ProcessBuilder("true").start().waitFor();
                    socket.getOutputStream().write(value);
                }
            } catch (java.io.IOException error) {
            }
        }
    }
}
"""

# Like inetd, starts a program for each connection, and then runs its second argument.
INETD = """
import os, socket, subprocess, sys
ECHO = "import os, sys; fd = int(sys.argv[1])\\nwhile data := os.read(fd, 99): os.write(fd, data)"
listener, connections = socket.create_server(("127.0.0.1", int(sys.argv[1]))), []
while True:
    connection = listener.accept()[0]
    connection.set_inheritable(True)
    command = [sys.executable, "-c", ECHO, str(connection.fileno())]
    exec(sys.argv[2])
"""

# Prints the number of locks on a listener that 20, and then 40, programs have inherited.
LOCK_COUNTER = """
import os, socket, sys
listener, path = socket.create_server(("127.0.0.1", 0)), "/bin/true"
listener.set_inheritable(True)
for _ in range(2):
    for _ in range(20):
        os.waitpid(eval(sys.argv[1]), 0)
    print(open(f"/proc/self/fdinfo/{listener.fileno()}").read().count("lock:"))
"""


@pytest.fixture
def start_server_pair(make_pair, close_at_teardown, tmp_path):
    def start_server_pair(interpreter, file_name, source, *arguments):
        address, path = allocate_address(), tmp_path / file_name
        path.write_text(source)
        command = [*EXEC_PREFIX, *interpreter, path, get_port(address), *arguments]
        return make_pair(close_at_teardown(Daemon(address, *command)).address)

    return start_server_pair


def send_round_trips(client):
    for _ in range(ROUND_TRIPS_TO_ATTACH):
        check_round_trip(client, None, b".")


def wait_for_rings(proxies, client):
    def uses_rings():
        before = proxies.egress.get_service()["ring_bytes"]
        send_round_trips(client)
        service = proxies.egress.get_service()
        return service["ring_streams"] == 1 and service["ring_bytes"] > before

    wait_until(uses_rings, "the server to use rings")


def test_node_cluster_worker_gets_rings(start_server_pair):
    proxies = start_server_pair([require_program("node")], "server.js", NODE_CLUSTER)
    wait_for_rings(proxies, proxies.connect())


def test_jvm_gets_rings_again_after_running_a_command(start_server_pair):
    java = [require_program("java"), "-XX:-UsePerfData"]
    proxies = start_server_pair(java, "Server.java", JAVA_SERVER)
    client = proxies.connect()
    wait_for_rings(proxies, client)
    check_round_trip(client, None, b"!")
    wait_until(lambda: proxies.egress.get_service()["ring_exits"].get("application"))
    wait_for_rings(proxies, client)


@pytest.mark.parametrize(
    "start_program",
    [
        "os.fork() or os.execv(command[0], command)",
        "os.posix_spawn(command[0], command, os.environ)",
        "subprocess.Popen(command, pass_fds=[connection.fileno()])",
    ],
    ids=["fork", "posix_spawn", "vfork"],
)
def test_program_gets_rings_for_an_inherited_socket(start_server_pair, start_program):
    action = f"{start_program}; connection.close()"
    proxies = start_server_pair([sys.executable], "inetd.py", INETD, action)
    wait_for_rings(proxies, proxies.connect())


@pytest.mark.parametrize(
    "start_program",
    ["os.fork() or os.execve(path, [path], {})", "os.posix_spawn(path, [path], {})"],
    ids=["fork", "posix_spawn"],
)
def test_programs_without_the_library_leave_a_bounded_number_of_locks(start_program):
    output = run_and_get_output(*EXEC_PREFIX, sys.executable, "-c", LOCK_COUNTER, start_program)
    first_count, second_count = map(int, output.split())
    assert second_count == first_count


def test_streams_names_the_other_holder_as_the_reason(start_server_pair):
    action = "os.posix_spawn(command[0], command, os.environ); connections.append(connection)"
    proxies = start_server_pair([sys.executable], "inetd.py", INETD, action)
    client = proxies.connect()
    expected = "the socket was inherited through exec, and another process may still have it open"

    def reports_reason():
        send_round_trips(client)
        return proxies.egress.wait_for_stream(service="app")["carrier_text"] == expected

    wait_until(reports_reason)
    assert proxies.egress.get_service()["socket_streams"] == {"application": 1}
    assert proxies.egress.get_service()["ring_bytes"] == 0
