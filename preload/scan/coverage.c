#include "scan/coverage.h"

#include "base/process.h"
#include "scan/syscall_site.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr size_t MAX_OBJECT_NAME_LEN = 60;

static struct {
    atomic_bool is_recorded;
    char description[150]; /* its last byte is never written */
} gaps[COVERAGE_GAP_KIND_COUNT];

static const Elf64_Phdr *exempt_segments;
static atomic_bool is_scanning_started;
static _Atomic uint64_t next_serial; /* objects with a lower serial have been scanned */

void coverage_record_gap(enum coverage_gap_kind kind, const char *object_name,
                         const char *predicate)
{
    for (size_t i = 0; i <= kind; i++) {
        if (atomic_exchange(&gaps[i].is_recorded, true))
            continue;
        char *text = gaps[i].description;
        strncat(text, object_name[0] != '\0' ? object_name : "the program", MAX_OBJECT_NAME_LEN);
        strncat(text, " ", 2);
        strncat(text, predicate, sizeof gaps[i].description - MAX_OBJECT_NAME_LEN - 3);
    }
}

const char *coverage_get_gap(enum coverage_gap_kind kind)
{
    return gaps[kind].is_recorded ? gaps[kind].description : nullptr;
}

void coverage_exempt_object(const struct elf_object *object)
{
    exempt_segments = object->segments;
}

/* Whether the library must intercept the system call. One that only creates a descriptor, such as
 * socket() or open(), is harmless, because that descriptor is then not tracked. */
static bool affects_sockets(const struct syscall_site *site)
{
    switch (site->number) {
    case SYS_read:
    case SYS_readv:
    case SYS_write:
    case SYS_writev:
    case SYS_ioctl:
        /* The standard streams never have rings. */
        return site->first_argument == SYSCALL_VALUE_UNKNOWN ||
               site->first_argument > STDERR_FILENO;
    case SYS_prctl:
        return site->first_argument == SYSCALL_VALUE_UNKNOWN ||
               site->first_argument == PR_SET_SECCOMP;
#ifdef SYS_poll /* newer architectures lack all of these */
    case SYS_poll:
    case SYS_select:
    case SYS_dup2:
    case SYS_epoll_wait:
    case SYS_fork:
#endif
#ifdef SYS_epoll_pwait2
    case SYS_epoll_pwait2:
#endif
    case SYS_preadv2:
    case SYS_pwritev2:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg:
    case SYS_sendfile:
    case SYS_splice:
    case SYS_io_submit:
    case SYS_shutdown:
    case SYS_setsockopt:
    case SYS_fcntl:
    case SYS_dup:
    case SYS_dup3:
    case SYS_close:
    case SYS_close_range:
    case SYS_ppoll:
    case SYS_pselect6:
    case SYS_epoll_ctl:
    case SYS_epoll_pwait:
    case SYS_clone:
    case SYS_clone3:
    case SYS_execve:
    case SYS_execveat:
    case SYS_seccomp:
        return true;
    default:
        return false;
    }
}

/* Go's linker writes a note with the build ID. Its segment may start with another note. */
static bool is_go_program(const struct elf_object *object)
{
    static const char type_and_name[8] = "\4\0\0\0Go";
    for (size_t i = 0; i < object->segment_count; i++) {
        const Elf64_Phdr *segment = &object->segments[i];
        const void *notes = elf_object_get_pointer(object, segment->p_vaddr);
        if (segment->p_type == PT_NOTE &&
            elf_object_find_segment(object, PT_LOAD, notes) != nullptr &&
            memmem(notes, segment->p_memsz, type_and_name, sizeof type_and_name) != nullptr)
            return true;
    }
    return false;
}

static void on_syscall_site(const struct syscall_site *site, void *context)
{
    const char *name = ((const struct elf_object *)context)->name;
    if (site->number == SYS_connect)
        coverage_record_gap(COVERAGE_GAP_CONNECT, name, "connects by an inline system call");
    else if (site->number == SYSCALL_VALUE_UNKNOWN)
        coverage_record_gap(COVERAGE_GAP_POSSIBLE_CONNECT, name,
                            "makes an inline system call with a variable number");
    else if (site->number == SYS_io_uring_setup || site->number == SYS_io_uring_enter)
        coverage_record_gap(COVERAGE_GAP_POSSIBLE_CONNECT, name,
                            "uses io_uring by inline system calls");
    else if (affects_sockets(site))
        coverage_record_gap(COVERAGE_GAP_IO, name, "makes inline system calls on descriptors");
}

struct scan_pass {
    uint64_t first_serial, next_serial;
};

static void scan_object(const struct elf_object *object, void *context)
{
    struct scan_pass *pass = context;
    pass->next_serial = object->serial + 1;
    if (object->serial < pass->first_serial || object->segments == exempt_segments ||
        elf_object_is_part_of_libc(object) || elf_object_is_this_library(object))
        return;
    if (is_go_program(object))
        coverage_record_gap(COVERAGE_GAP_CONNECT, object->name,
                            "is written in Go, which bypasses the C library");
    else if (!syscall_sites_visit(object, on_syscall_site, (void *)object))
        coverage_record_gap(COVERAGE_GAP_POSSIBLE_CONNECT, object->name,
                            "has code that cannot be scanned for system calls");
}

/* Concurrent passes need no lock: at worst they scan an object twice. */
void coverage_scan_new_objects(void)
{
    if (!is_scanning_started)
        return;
    struct scan_pass pass = {.first_serial = next_serial};
    elf_objects_visit(scan_object, &pass);
    next_serial = pass.next_serial;
}

void coverage_start_scanning(void)
{
    is_scanning_started = true;
    if (next_serial == 0)
        coverage_scan_new_objects();
}

bool coverage_allows_rings(int fd)
{
    coverage_start_scanning();
    const char *gap = coverage_get_gap(COVERAGE_GAP_IO);
    if (gap != nullptr)
        process_log_debug("descriptor %d stays on its socket: %s", fd, gap);
    return gap == nullptr;
}
