/* tests/preload/case.h: test cases, and the transcript of their results.
 * tests/e2e/test_preload_calls.py runs each case with and without the library, so every expectation
 * also holds for plain sockets. */
#pragma once
#include "base/util.h"

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

struct preload_test_case {
    const char *file, *name;
    void (*run)(void);
    struct preload_test_case *next;
};

void case_register(struct preload_test_case *test_case);

#define CASE(title)                                                                                \
    static void title(void);                                                                       \
    [[gnu::constructor]] static void register_##title(void)                                        \
    {                                                                                              \
        static struct preload_test_case entry = {                                                  \
            .file = __FILE__, .name = #title, .run = (title)};                                     \
        case_register(&entry);                                                                     \
    }                                                                                              \
    static void title(void)

struct preload_test_config {
    const char *program;         /* argv[0] */
    const char *route, *backend; /* HOST:PORT to connect to, and to listen on */
    bool local_accepts;          /* whether the socket under test is the accepted one */
    pid_t proxy_pid;             /* of the proxy that the socket under test is connected to */
    bool has_library;
};

extern struct preload_test_config config;

/* Writes one line of the transcript. Preserves errno. */
[[gnu::format(printf, 1, 2)]] void log_line(const char *format, ...);

enum preload_exit_status {
    EXIT_UNEXPECTED = 1, /* the case may be retried if the proxy closed its rings as stalled */
    EXIT_FATAL = 2       /* never retried */
};

/* A sentinel that no call under test stores in errno. */
constexpr int ERRNO_UNTOUCHED = EDOM;

void case_check_result(const char *expression, long result, long expected, int expected_errno);
[[noreturn]] void case_abort(const char *file, int line, const char *expression);

/* Each logs its result to the transcript, and exits with EXIT_UNEXPECTED on a mismatch. */
#define EXPECT_RESULT(call, expected)                                                              \
    (errno = ERRNO_UNTOUCHED,                                                                      \
     case_check_result(#call, (long)(call), (long)(expected), ERRNO_UNTOUCHED))
#define EXPECT_ERRNO(call, error)                                                                  \
    (errno = ERRNO_UNTOUCHED, case_check_result(#call, (long)(call), -1, error))
#define EXPECT_TRUE(condition) case_check_result(#condition, (condition), true, 0)

/* Logs only a failure, and then exits with EXIT_FATAL. For setup, loops, threads and payload
 * checks. */
#define REQUIRE(condition) ((condition) ? (void)0 : case_abort(__FILE__, __LINE__, #condition))

uint64_t get_time_ms(void);
void sleep_us(long us);

pid_t fork_child(void);
/* Returns the exit status of `child`, or 128 plus the signal that killed it. */
int wait_for_child(pid_t child);

/* Makes a system call that bypasses the library. Returns -errno on failure. */
long call_unintercepted(long number, long first, const void *second, size_t third);
