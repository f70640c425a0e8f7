#include "case.h"

#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

struct preload_test_config config;
static struct preload_test_case *cases, **cases_end = &cases;

void case_register(struct preload_test_case *test_case)
{
    *cases_end = test_case;
    cases_end = &test_case->next;
}

void log_line(const char *format, ...)
{
    int saved_errno = errno;
    char line[400];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    size_t len = strlen(line);
    line[len] = '\n';
    if (write(STDOUT_FILENO, line, len + 1) < 0)
        _exit(EXIT_FATAL);
    errno = saved_errno;
}

static const char *format_errno(int error)
{
    return error == ERRNO_UNTOUCHED || error == 0 ? "" : strerror(error);
}

void case_check_result(const char *expression, long result, long expected, int expected_errno)
{
    int error = expected_errno != 0 ? errno : 0;
    log_line("%s = %ld %s", expression, result, format_errno(error));
    if (result == expected && error == expected_errno)
        return;
    log_line("FAILED: expected %ld %s", expected, format_errno(expected_errno));
    _exit(EXIT_UNEXPECTED);
}

void case_abort(const char *file, int line, const char *expression)
{
    log_line("FATAL: %s:%d: %s %s", file, line, expression, format_errno(errno));
    _exit(EXIT_FATAL);
}

uint64_t get_time_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

void sleep_us(long us)
{
    struct timespec remaining = {.tv_sec = us / 1000000, .tv_nsec = us % 1000000 * 1000};
    while (clock_nanosleep(CLOCK_MONOTONIC, 0, &remaining, &remaining) == EINTR)
        continue;
}

pid_t fork_child(void)
{
    pid_t child = fork();
    REQUIRE(child >= 0);
    return child;
}

int wait_for_child(pid_t child)
{
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    REQUIRE(!WIFEXITED(status) || WEXITSTATUS(status) != EXIT_FATAL);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* A function that makes the system call in its first argument. */
#ifdef __x86_64__
/* mov rax, rdi; mov rdi, rsi; mov rsi, rdx; mov rdx, rcx; syscall; ret */
[[gnu::section(".data")]] static uint8_t syscall_code[] = {
    0x48, 0x89, 0xf8, 0x48, 0x89, 0xf7, 0x48, 0x89, 0xd6, 0x48, 0x89, 0xca, 0x0f, 0x05, 0xc3};
#else
/* mov x8, x0; mov x0, x1; mov x1, x2; mov x2, x3; svc 0; ret */
[[gnu::section(".data")]] static uint32_t syscall_code[] = {0xaa0003e8, 0xaa0103e0, 0xaa0203e1,
                                                            0xaa0303e2, 0xd4000001, 0xd65f03c0};
#endif

long call_unintercepted(long number, long first, const void *second, size_t third)
{
    /* Only code that is generated at run time escapes the library's scan. */
    static char *code;
    if (code == nullptr) {
        code = mmap(nullptr, sizeof syscall_code, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(code != MAP_FAILED);
        memcpy(code, syscall_code, sizeof syscall_code);
        REQUIRE(mprotect(code, sizeof syscall_code, PROT_READ | PROT_EXEC) == 0);
        __builtin___clear_cache(code, code + sizeof syscall_code);
    }
    return ((typeof(&call_unintercepted))code)(number, first, second, third);
}

static int list_cases(void)
{
    for (const struct preload_test_case *entry = cases; entry != nullptr; entry = entry->next) {
        const char *topic = strrchr(entry->file, '/') + 1;
        log_line("%.*s %s", (int)strcspn(topic, "."), topic, entry->name);
    }
    return 0;
}

/* The program that the exec and spawn cases start: it echoes five bytes on `fd`. */
static int echo_once(int fd)
{
    char bytes[5];
    for (size_t i = 0; i < sizeof bytes; i++)
        REQUIRE(read(fd, &bytes[i], 1) == 1);
    REQUIRE(write(fd, bytes, sizeof bytes) == sizeof bytes);
    return 0;
}

int main(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "list") == 0)
        return list_cases();
    if (count == 3 && strcmp(arguments[1], "echo") == 0)
        return echo_once((int)strtol(arguments[2], nullptr, 10));
    for (const struct preload_test_case *entry = cases; count == 6 && entry != nullptr;
         entry = entry->next) {
        if (strcmp(entry->name, arguments[1]) != 0)
            continue;
        config =
            (struct preload_test_config){.program = arguments[0],
                                         .route = arguments[2],
                                         .backend = arguments[3],
                                         .local_accepts = strcmp(arguments[4], "accepted") == 0,
                                         .proxy_pid = (int)strtol(arguments[5], nullptr, 10),
                                         .has_library = getenv("LD_PRELOAD") != nullptr};
        REQUIRE(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        signal(SIGPIPE, SIG_IGN);
        entry->run();
        log_line("done");
        return 0;
    }
    fputs("Usage: preload-calls list\n"
          "       preload-calls CASE ROUTE BACKEND dialled|accepted PROXY_PID\n",
          stderr);
    return EXIT_FATAL;
}
