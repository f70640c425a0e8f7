#include "intercept/redirect.h"

#include "base/elf_object.h"
#include "scan/coverage.h"

#include <sys/auxv.h>
#include <sys/mman.h>

constexpr size_t MAX_REDIRECTS = 384;
constexpr size_t FILTER_BITS = 8192;

struct redirect_plan {
    const struct redirect_hook *libc_hooks;
    struct elf_object self, libc, liburing; /* zeroed if not found */
    size_t self_symbol_count;
    uint64_t filter[FILTER_BITS / 64]; /* rules out most addresses without a search */
    size_t count;
    struct redirect {
        uintptr_t original, wrapper;
        bool is_cancelled;
    } entries[MAX_REDIRECTS];
};

static void record_failure(const struct elf_object *object)
{
    coverage_record_gap(COVERAGE_GAP_POSSIBLE_CONNECT, object->name,
                        "has symbols that cannot be redirected to the library");
}

static size_t get_filter_bit(uintptr_t address)
{
    return address / 16 % FILTER_BITS;
}

/* Returns 0 if `address` is not redirected. */
static uintptr_t find_wrapper(const struct redirect_plan *plan, uintptr_t address)
{
    size_t bit = get_filter_bit(address);
    if ((plan->filter[bit / 64] >> bit % 64 & 1) == 0)
        return 0;
    for (size_t i = 0; i < plan->count; i++)
        if (plan->entries[i].original == address && !plan->entries[i].is_cancelled)
            return plan->entries[i].wrapper;
    return 0;
}

/* Returns the function that `object` exports as `name`, or nullptr. */
static void *add_redirect(struct redirect_plan *plan, const struct elf_object *object,
                          const char *name, uintptr_t wrapper)
{
    void *original = elf_object_find_function(object, name);
    if (original == nullptr)
        return nullptr;
    size_t bit = get_filter_bit((uintptr_t)original);
    plan->filter[bit / 64] |= UINT64_C(1) << bit % 64;
    if (plan->count < MAX_REDIRECTS)
        plan->entries[plan->count++] = (struct redirect){(uintptr_t)original, wrapper, false};
    else
        record_failure(object);
    return original;
}

static void add_hooks(struct redirect_plan *plan, const struct elf_object *object,
                      const struct redirect_hook *hooks)
{
    for (const struct redirect_hook *hook = hooks; hook->name != nullptr; hook++)
        if (*hook->original == nullptr)
            *hook->original =
                (real_fn *)add_redirect(plan, object, hook->name, (uintptr_t)hook->wrapper);
}

/* Returns the name of this library's symbol `index`, or nullptr if that is no wrapper. */
static const char *get_wrapper_name(const struct redirect_plan *plan, size_t index)
{
    const Elf64_Sym *symbol = &plan->self.symbols[index];
    return plan->self.strings != nullptr && elf_symbol_is_function(symbol)
               ? plan->self.strings + symbol->st_name
               : nullptr;
}

static uintptr_t find_wrapper_by_name(const struct redirect_plan *plan, const char *name)
{
    return (uintptr_t)elf_object_find_function(&plan->self, name);
}

static void find_objects(const struct elf_object *object, void *context)
{
    struct redirect_plan *plan = context;
    if (elf_object_is_this_library(object))
        plan->self = *object;
    else if (plan->libc.name == nullptr && elf_object_is_libc(object))
        plan->libc = *object;
    else if (plan->liburing.name == nullptr && elf_object_has_name_prefix(object, "liburing.so"))
        plan->liburing = *object;
}

static void add_libc_redirects(const struct elf_object *object, void *context)
{
    struct redirect_plan *plan = context;
    if (!elf_object_is_part_of_libc(object))
        return;
    add_hooks(plan, object, plan->libc_hooks);
    for (size_t i = 0; i < plan->self_symbol_count; i++) {
        const char *name = get_wrapper_name(plan, i);
        if (name != nullptr)
            add_redirect(plan, object, name, find_wrapper_by_name(plan, name));
    }
}

/* Also cancels those of the function's aliases. Returns false if `wrapper` has no redirect. */
static bool cancel_redirects(struct redirect_plan *plan, uintptr_t wrapper)
{
    bool is_found = false;
    for (size_t i = 0; i < plan->count; i++) {
        if (plan->entries[i].wrapper != wrapper)
            continue;
        is_found = true;
        for (size_t j = 0; j < plan->count; j++)
            plan->entries[j].is_cancelled |= plan->entries[j].original == plan->entries[i].original;
    }
    return is_found;
}

/* A wrapper calls the interposer that follows this library, and that one must reach the C library,
 * or the two would call each other forever. Rings would also hide calls from the interposer. */
static void exclude_interposed_functions(const struct elf_object *object, void *context)
{
    struct redirect_plan *plan = context;
    /* Many programs link libbsd, whose closefrom() is an implementation of its own. */
    if (object->serial <= plan->self.serial || object->serial >= plan->libc.serial ||
        elf_object_is_part_of_libc(object) || elf_object_has_name_prefix(object, "libbsd.so"))
        return;
    for (size_t i = 0; i < plan->self_symbol_count; i++) {
        const char *name = get_wrapper_name(plan, i);
        if (name != nullptr && elf_object_find_function(object, name) != nullptr &&
            cancel_redirects(plan, find_wrapper_by_name(plan, name)))
            coverage_record_gap(COVERAGE_GAP_IO, object->name,
                                "wraps the same functions, and is loaded after the library");
    }
}

/* Returns the protection that the dynamic linker gave the page at `page`, which holds `pointer`. */
static int get_protection(const struct elf_object *object, const void *pointer, uintptr_t page,
                          size_t page_size)
{
    const Elf64_Phdr *relro = elf_object_find_segment(object, PT_GNU_RELRO, pointer);
    if (relro != nullptr && page + page_size <= object->base + relro->p_vaddr + relro->p_memsz)
        return PROT_READ;
    uint32_t flags = elf_object_find_segment(object, PT_LOAD, pointer)->p_flags;
    return PROT_READ | ((flags & PF_W) != 0 ? PROT_WRITE : 0) |
           ((flags & PF_X) != 0 ? PROT_EXEC : 0);
}

/* Adds write permission to `len` bytes of one segment, or restores their protection. */
static bool set_writable(const struct elf_object *object, void *start, size_t len, bool is_writable)
{
    size_t page_size = getauxval(AT_PAGESZ);
    size_t offset = (uintptr_t)start % page_size;
    char *page = (char *)start - offset;
    int protection = get_protection(object, start, (uintptr_t)page, page_size);
    if ((protection & PROT_WRITE) != 0)
        return true;
    // NOLINTNEXTLINE(clang-analyzer-security.MmapWriteExec): symbols can share a page with code.
    if (mprotect(page, offset + len, protection | (is_writable ? PROT_WRITE : 0)) == 0)
        return true;
    if (is_writable)
        record_failure(object);
    return false;
}

static void rewrite_symbols(const struct redirect_plan *plan, const struct elf_object *object)
{
    size_t count = elf_object_count_symbols(object);
    size_t len = count * sizeof *object->symbols;
    bool is_writable = false;
    for (size_t i = 0; i < count; i++) {
        Elf64_Sym *symbol = &object->symbols[i];
        uintptr_t wrapper = find_wrapper(plan, object->base + symbol->st_value);
        if (wrapper == 0 || !elf_symbol_is_function(symbol))
            continue;
        if (!is_writable && !set_writable(object, object->symbols, len, true))
            return;
        is_writable = true;
        symbol->st_value = wrapper - object->base;
    }
    if (is_writable)
        set_writable(object, object->symbols, len, false);
}

static void rewrite_references(const struct redirect_plan *plan, const struct elf_object *object,
                               int64_t table_tag, int64_t size_tag, size_t first)
{
    const Elf64_Rela *relocations = elf_object_get_dynamic_table(object, table_tag);
    size_t count = elf_object_get_dynamic_value(object, size_tag) / sizeof *relocations;
    for (size_t i = first; relocations != nullptr && i < count; i++) {
        uintptr_t *slot = elf_object_get_pointer(object, relocations[i].r_offset);
        if (ELF64_R_SYM(relocations[i].r_info) == 0 || (uintptr_t)slot % sizeof *slot != 0)
            continue;
        uintptr_t wrapper = find_wrapper(plan, *slot);
        if (wrapper != 0 && set_writable(object, slot, sizeof *slot, true)) {
            *slot = wrapper;
            set_writable(object, slot, sizeof *slot, false);
        }
    }
}

static void rewrite_object(const struct elf_object *object, void *context)
{
    const struct redirect_plan *plan = context;
    if (elf_object_is_part_of_libc(object) || object->segments == plan->liburing.segments) {
        rewrite_symbols(plan, object);
    } else if (object->segments != plan->self.segments) {
        /* The relative relocations come first, and name no symbol. */
        rewrite_references(plan, object, DT_RELA, DT_RELASZ,
                           elf_object_get_dynamic_value(object, DT_RELACOUNT));
        rewrite_references(plan, object, DT_JMPREL, DT_PLTRELSZ, 0);
    }
}

void redirect_install(const struct redirect_hook *libc_hooks,
                      const struct redirect_hook *liburing_hooks)
{
    struct redirect_plan plan = {.libc_hooks = libc_hooks};
    real_resolve_all(); /* while the symbols still point to the C library */
    elf_objects_visit(find_objects, &plan);
    if (plan.libc.serial <= plan.self.serial) {
        coverage_record_gap(COVERAGE_GAP_POSSIBLE_CONNECT, "", "did not preload the library");
        return;
    }
    plan.self_symbol_count = elf_object_count_symbols(&plan.self);
    elf_objects_visit(add_libc_redirects, &plan);
    elf_objects_visit(exclude_interposed_functions, &plan);
    if (plan.liburing.name != nullptr) {
        add_hooks(&plan, &plan.liburing, liburing_hooks);
        coverage_exempt_object(&plan.liburing);
    }
    elf_objects_visit(rewrite_object, &plan);
}
