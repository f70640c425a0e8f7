/* preload/scan/syscall_site.h: finds the system call instructions in a loaded object, and the
 * constants that the code before them loads. Thread-safe and async-signal-safe. */
#pragma once
#include "base/elf_object.h"

/* The value of a register that is not known to hold a constant. */
constexpr int64_t SYSCALL_VALUE_UNKNOWN = -1;

struct syscall_site {
    const uint8_t *instruction;
    int64_t number, first_argument;
};

typedef void syscall_site_visitor(const struct syscall_site *site, void *context);

/* Calls `visit` for each site in the executable segments of `object`. Returns false if a segment
 * cannot be read, or if there is no decoder for this architecture. */
bool syscall_sites_visit(const struct elf_object *object, syscall_site_visitor *visit,
                         void *context);
