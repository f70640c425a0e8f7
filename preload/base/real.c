#include "base/real.h"

#include "base/elf_object.h"

#include <errno.h>
#include <stdatomic.h>

static_assert(sizeof(long) == 8, "WRAP_ALIAS requires that the *64 functions equal the plain ones");

real_fn *_Atomic real_functions[REAL_COUNT];
bool real_is_interposed[REAL_COUNT];

#define REAL_NAME(name) #name,
static const char *const names[] = {REAL_FUNCTIONS(REAL_NAME)};

/* Substitutes for a function that the C library lacks. */
static long fail_with_enosys(void)
{
    errno = ENOSYS;
    return -1;
}

static void resolve_in_object(const struct elf_object *object)
{
    for (enum real_function function = 0; function < REAL_COUNT; function++) {
        if (real_functions[function] != nullptr)
            continue;
        real_fn *found = (real_fn *)elf_object_find_function(object, names[function]);
        if (found != nullptr) {
            real_is_interposed[function] = !elf_object_is_part_of_libc(object);
            real_functions[function] = found;
        }
    }
}

/* Skips libpthread. Before glibc 2.34 it duplicates functions of libc, and some of its copies call
 * libc through dynamic symbols, which lead back to the wrappers. */
static void resolve_if_next(const struct elf_object *object, void *context)
{
    bool *is_after_this_library = context;
    if (*is_after_this_library &&
        (elf_object_is_libc(object) || !elf_object_is_part_of_libc(object)))
        resolve_in_object(object);
    *is_after_this_library |= elf_object_is_this_library(object);
}

static void resolve_if_part_of_libc(const struct elf_object *object, void *)
{
    if (elf_object_is_part_of_libc(object))
        resolve_in_object(object);
}

void real_resolve_all(void)
{
    static atomic_bool is_resolved;
    if (is_resolved)
        return;
    elf_objects_visit(resolve_if_next, &(bool){});
    elf_objects_visit(resolve_if_part_of_libc, nullptr);
    for (enum real_function function = 0; function < REAL_COUNT; function++)
        if (real_functions[function] == nullptr)
            real_functions[function] = (real_fn *)fail_with_enosys;
    is_resolved = true;
}
