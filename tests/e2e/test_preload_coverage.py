"""No call of a program bypasses the library: it is intercepted, or the process stays on sockets."""
import errno
import platform
import socket
import subprocess

import pytest

from harness import TIMEOUT, allocate_address, require_program
from harness.ports import get_port
from test_preload_calls import (
    LIBRARY,
    SOCKET_ONLY_CASE,
    compare_transcripts,
    list_cases,
    run_tool,
)

RING_CASE = "aliases_use_rings"
CAPTURE_ENV = {"SIDELANE_CAPTURE": "192.0.2.7:80"}
EXIT_CANNOT_EXECUTE = 126


@pytest.fixture
def pair(make_pair):
    return make_pair(allocate_address())


def compile_source(path, source, *options, language="c"):
    command = [require_program("gcc"), "-D_GNU_SOURCE", "-x", language, "-", "-o", path, *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def compile_module(directory, source, *options, language="c"):
    path = directory / "module.so"
    return compile_source(path, source, "-shared", "-fPIC", *options, language=language)


def make_env(*libraries, **variables):
    return {"LD_PRELOAD": ":".join(map(str, libraries)), **variables}


def run_command(command, env):
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)


def test_symbol_lookup(pair):
    for case in list_cases("symbol_lookup"):
        compare_transcripts(pair, case, "dialled")


def test_library_does_not_import_dlsym():
    """dlsym() allocates memory before glibc 2.34, and jemalloc calls syscall() under its lock."""
    imports = run_tool("nm", "--dynamic", "--undefined-only", LIBRARY).split()
    assert "dlsym" not in [name.partition("@")[0] for name in imports]


DESCRIPTORS, VARIABLE = "inline system calls on descriptors", "with a variable number"
LONG_PROLOGUE = ".rept 100; vpaddd ymm1, ymm2, [rax + rbx * 4 + 0x50f]; add rcx, 0x50f; .endr"

# The instructions of a function, and what the library reports for them.
X86_FUNCTIONS = {
    "immediate": ("mov eax, 1; mov ecx, 0x50f; movabs rdx, 0x50f00000001b8", None),
    "displacement": ("mov eax, 3; lea rcx, [rip + 0x50f]; call .+0x514", None),
    "two_instructions": ("mov eax, 3; and cl, 0x0f; add eax, 1000", None),
    "long_function": (LONG_PROLOGUE, None),
    "futex": ("mov eax, 202; mov rdi, rbx; xor r10d, r10d; syscall", None),
    "futex_loop": ("mov r9d, 202; 1: mov eax, r9d; syscall; test eax, eax; js 1b", None),
    "futex_after_epilogue": (
        "mov r13d, 202; jz 1f; pop r13; ret; 1: mov eax, r13d; syscall",
        None,
    ),
    "write_to_stderr": ("mov edi, 2; mov eax, 1; syscall", None),
    "read": ("xor eax, eax; syscall", DESCRIPTORS),
    "write": ("mov eax, 1; syscall", DESCRIPTORS),
    "close_in_long_function": (f"{LONG_PROLOGUE}; mov eax, 3; syscall", DESCRIPTORS),
    "epoll_wait_by_copy": ("mov r8d, 232; mov rax, r8; syscall", DESCRIPTORS),
    "parameter": ("mov rax, rdi; syscall", VARIABLE),
    "modified": ("mov eax, 202; sub al, 201; syscall", VARIABLE),
    "conditional_move": ("mov eax, 202; cmovz eax, esi; syscall", VARIABLE),
    "merged_branches": ("mov eax, 1; jz 1f; mov eax, 202; 1: syscall", VARIABLE),
    "shared_tail": ("mov eax, 202; 1: syscall; ret; mov eax, 1; jmp 1b", VARIABLE),
    "modified_in_loop": ("mov r9d, 202; 1: mov eax, r9d; syscall; dec r9d; jnz 1b", VARIABLE),
    "jump_table": ("mov eax, 202; jmp rcx; syscall", VARIABLE),
    "io_uring": ("mov eax, 425; syscall", "uses io_uring"),
}

# The same for bytes of an executable segment that have no unwind information.
X86_BYTES = {
    "table": (".quad 8, 0x50f9914, 0xb8, 0x50f", None),
    "string": ('.asciz "\\017\\005"', None),
    "close": ("mov eax, 3; syscall; ret", DESCRIPTORS),
    "parameter": (".fill 64, 1, 0x90; mov rax, [rsp + 8]; syscall; ret", VARIABLE),
}


def assemble_module(directory, instructions):
    source = f'.section .note.GNU-stack, ""\n.intel_syntax noprefix\n.text\n{instructions}\n'
    return compile_module(directory, source, language="assembler")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are for x86-64")
@pytest.mark.parametrize(
    "instructions, expected",
    [(f".cfi_startproc; {code}; ret; .cfi_endproc", gap) for code, gap in X86_FUNCTIONS.values()]
    + list(X86_BYTES.values()),
    ids=[*X86_FUNCTIONS, *(f"unlisted_{name}" for name in X86_BYTES)],
)
def test_scan_finds_only_system_calls_that_can_affect_sockets(tmp_path, instructions, expected):
    env = make_env(assemble_module(tmp_path, instructions), LIBRARY, SIDELANE_DEBUG="1")
    result = run_command(["/bin/true"], env | CAPTURE_ENV)
    reasons = [line for line in result.stderr.splitlines() if "stay on their sockets" in line]
    assert result.returncode == 0
    if expected is None:
        assert reasons == []
    else:
        assert len(reasons) == 1 and "module.so" in reasons[0] and expected in reasons[0]


INLINE_CONNECT_SOURCE = r"""
#ifdef __x86_64__
void connect_inline(void) { __asm__("mov $42, %eax; syscall"); }
#else
void connect_inline(void) { __asm__("mov x8, 203; svc 0"); }
#endif
"""


def test_inline_connect_is_refused_if_capture_is_required(tmp_path):
    env = make_env(compile_module(tmp_path, INLINE_CONNECT_SOURCE), LIBRARY)
    result = run_command(["/bin/echo", "ran"], env | CAPTURE_ENV)
    assert (result.returncode, result.stdout) == (EXIT_CANNOT_EXECUTE, "")
    assert "module.so connects by an inline system call" in result.stderr
    result = run_command(["/bin/echo", "ran"], env | {"SIDELANE_CAPTURE": "?192.0.2.7:80"})
    assert (result.returncode, result.stdout, result.stderr) == (0, "ran\n", "")


# Connects to 127.0.0.1 at the port in argv[1], by the method in argv[2].
CONNECT_SOURCE = r"""
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int __connect(int fd, const void *address, socklen_t len);

int main(int, char **argv)
{
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}};
    typeof(&__connect) from_handle = dlsym(dlopen("libc.so.6", RTLD_NOW), "connect");
    int fd = syscall(SYS_socket, AF_INET, SOCK_STREAM, 0);
    if (argv[2][0] == 's')
        return syscall(SYS_connect, fd, &address, sizeof address) != 0;
    return (argv[2][0] == 'a' ? __connect : from_handle)(fd, &address, sizeof address) != 0;
}
"""


def test_no_method_of_connecting_bypasses_capture(tmp_path, close_at_teardown):
    """No proxy runs, so a connection to a required range must fail."""
    program = compile_source(tmp_path / "connect", CONNECT_SOURCE, "-Wl,-z,now,-z,relro")
    address = allocate_address()
    port = get_port(address)
    close_at_teardown(socket.create_server(("127.0.0.1", port)))
    processes = [
        subprocess.Popen([program, str(port), method], env=make_env(LIBRARY, SIDELANE_CAPTURE=item))
        for item in ("", address)
        for method in ("syscall", "alias", "handle")
    ]
    assert [process.wait(TIMEOUT) for process in processes] == [0, 0, 0, 1, 1, 1]


# Aborts at exit if it has not seen the program's calls.
INTERPOSER_SOURCE = r"""
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

static int write_count;

ssize_t write(int fd, const void *data, size_t len)
{
    write_count++;
    return ((typeof(&write))dlsym(RTLD_NEXT, "write"))(fd, data, len);
}

[[gnu::destructor]] static void check_write_count(void)
{
    if (write_count < 40)
        abort();
}
"""


def test_interposer_before_the_library_keeps_rings(pair, tmp_path):
    env = make_env(compile_module(tmp_path, INTERPOSER_SOURCE), LIBRARY)
    compare_transcripts(pair, RING_CASE, "dialled", env=env)


REPLACEMENT_SOURCE = r"""
#include <sys/syscall.h>

long syscall(long number, ...);
int close(int fd) { return syscall(SYS_close, fd); }
int connect(int fd, void *address, int len) { return syscall(SYS_connect, fd, address, len); }
long write(int fd, void *data, long len) { return syscall(SYS_write, fd, data, len); }
"""
ALIAS_INTERPOSER_SOURCE = "int __close(int fd); int close(int fd) { return __close(fd); }"
FAILING_MPROTECT_SOURCE = "int mprotect(void *start, unsigned long len, int flags) { return -1; }"


@pytest.mark.parametrize(
    "source",
    [INTERPOSER_SOURCE, ALIAS_INTERPOSER_SOURCE, REPLACEMENT_SOURCE, FAILING_MPROTECT_SOURCE],
    ids=["rtld_next", "alias", "syscall", "failing_mprotect"],
)
def test_interposer_after_the_library_runs_on_sockets(pair, tmp_path, source):
    env = make_env(LIBRARY, compile_module(tmp_path, source))
    compare_transcripts(pair, SOCKET_ONLY_CASE, "dialled", env=env)


EARLY_LOOKUP_SOURCE = r"""
#include <dlfcn.h>
#include <unistd.h>

[[gnu::constructor]] static void compare_addresses(void)
{
    if (dlsym(RTLD_NEXT, "close") != dlsym(RTLD_DEFAULT, "close"))
        _exit(1);
}
"""


def test_constructor_that_runs_before_the_library_finds_the_wrappers(tmp_path):
    env = make_env(LIBRARY, compile_module(tmp_path, EARLY_LOOKUP_SOURCE))
    assert run_command(["/bin/true"], env).returncode == 0


# Prints the result of creating an io_uring, if it has an argument.
LIBURING_SOURCE = r"""
#include <liburing.h>
#include <stdio.h>

int main(int argc, char **)
{
    if (argc > 1)
        printf("%d", io_uring_queue_init(1, &(struct io_uring){}, 0));
}
"""


def test_liburing_disables_rings_only_when_it_is_used(tmp_path):
    program = compile_source(tmp_path / "uring", LIBURING_SOURCE, "-luring", "-Wl,-z,now")
    env = make_env(LIBRARY, SIDELANE_DEBUG="1")
    assert "stay on their sockets" not in run_command([program], env | CAPTURE_ENV).stderr
    result = run_command([program, "use"], env)
    assert result.stdout == run_command([program, "use"], {}).stdout
    assert "stay on their sockets: the program uses io_uring" in result.stderr
    assert run_command([program, "use"], env | CAPTURE_ENV).stdout == str(-errno.ENOSYS)
