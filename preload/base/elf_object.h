/* preload/base/elf_object.h: reads the ELF objects that are loaded in this process. Unlike dlsym(),
 * no function allocates memory, so all of them work inside malloc(). Thread-safe. */
#pragma once
#include <link.h>
#include <stddef.h>
#include <stdint.h>

/* Valid until the object is unloaded. */
struct elf_object {
    const char *name; /* the soname, or else the file name; empty for the executable */
    uintptr_t base;   /* the load bias */
    const Elf64_Phdr *segments;
    size_t segment_count;
    const Elf64_Dyn *dynamic;
    Elf64_Sym *symbols;
    const char *strings;
    const uint32_t *gnu_hash;
    const uint16_t *versions;
    /* Its index plus the number of objects that were ever unloaded. That of an object which is
     * loaded later exceeds all that were reported before. */
    uint64_t serial;
};

typedef void elf_object_visitor(const struct elf_object *object, void *context);

/* Calls `visit` for each object of the default namespace, in load order. Holds a recursive lock of
 * the dynamic linker meanwhile. */
void elf_objects_visit(elf_object_visitor *visit, void *context);

/* Converts a virtual address from the object's headers or tables to a pointer. */
static inline void *elf_object_get_pointer(const struct elf_object *object, uintptr_t address)
{
    return (void *)(object->base + address); // NOLINT(*-no-int-to-ptr)
}

/* Returns the first segment of `type` that contains `pointer`, or of that type at all if `pointer`
 * is nullptr. Returns nullptr if there is none. */
const Elf64_Phdr *elf_object_find_segment(const struct elf_object *object, uint32_t type,
                                          const void *pointer);

/* Return the value of a dynamic entry, or 0 or nullptr if the object has no such `tag`. */
size_t elf_object_get_dynamic_value(const struct elf_object *object, int64_t tag);
void *elf_object_get_dynamic_table(const struct elf_object *object, int64_t tag);

size_t elf_object_count_symbols(const struct elf_object *object);

static inline bool elf_symbol_is_function(const Elf64_Sym *symbol)
{
    return ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_shndx != SHN_UNDEF;
}

/* Returns the default version of the function that `object` exports as `name`, or nullptr. */
void *elf_object_find_function(const struct elf_object *object, const char *name);

bool elf_object_has_name_prefix(const struct elf_object *object, const char *prefix);
bool elf_object_is_this_library(const struct elf_object *object);

/* Whether `object` is the main library of glibc or musl. */
bool elf_object_is_libc(const struct elf_object *object);

/* Also true for the C library's other objects, such as ld.so and libpthread, and for the vDSO. */
bool elf_object_is_part_of_libc(const struct elf_object *object);
