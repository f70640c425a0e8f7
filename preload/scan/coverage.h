/* preload/scan/coverage.h: decides whether the library intercepts every call that this process can
 * make on a socket. A way around the wrappers is a gap, and a gap is permanent. Thread-safe; all
 * functions preserve errno. */
#pragma once
#include "base/elf_object.h"

/* Each kind implies those before it. */
enum coverage_gap_kind {
    COVERAGE_GAP_IO,               /* I/O can bypass the library, so rings are unsafe */
    COVERAGE_GAP_POSSIBLE_CONNECT, /* the code that bypasses it may be able to connect */
    COVERAGE_GAP_CONNECT,          /* it does contain a connect() */
    COVERAGE_GAP_KIND_COUNT
};

/* `object_name` is copied, and is empty for the executable. `predicate` is a string constant that
 * completes a sentence about the object. */
void coverage_record_gap(enum coverage_gap_kind kind, const char *object_name,
                         const char *predicate);

/* Returns the description of the first gap of `kind` that is known so far, or nullptr. */
const char *coverage_get_gap(enum coverage_gap_kind kind);

/* Excludes one object from scans, because its entry points are intercepted. Call it at startup. */
void coverage_exempt_object(const struct elf_object *object);

/* Scans the loaded objects for inline system calls, unless that has been done. It reads all of
 * their code, so it is left until the result is needed. */
void coverage_start_scanning(void);

/* Starts scanning, and returns whether there is no gap. Otherwise it logs why `fd` gets no rings.
 */
bool coverage_allows_rings(int fd);

/* Scans the objects that were loaded since the last scan, if there was one. */
void coverage_scan_new_objects(void);
