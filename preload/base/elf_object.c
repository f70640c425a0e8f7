#include "base/elf_object.h"

#include <string.h>
#include <sys/param.h>

constexpr uint16_t VERSION_IS_HIDDEN = 0x8000;

struct gnu_hash_table {
    uint32_t bucket_count, first_symbol, bloom_word_count, bloom_shift;
    uint64_t bloom_words[]; /* followed by the buckets, and then by one hash for each symbol */
};

struct visit_state {
    elf_object_visitor *visit;
    void *context;
    uint64_t index;
};

const Elf64_Phdr *elf_object_find_segment(const struct elf_object *object, uint32_t type,
                                          const void *pointer)
{
    uintptr_t address = (uintptr_t)pointer - object->base;
    for (size_t i = 0; i < object->segment_count; i++) {
        const Elf64_Phdr *segment = &object->segments[i];
        if (segment->p_type == type &&
            (pointer == nullptr || address - segment->p_vaddr < segment->p_memsz))
            return segment;
    }
    return nullptr;
}

size_t elf_object_get_dynamic_value(const struct elf_object *object, int64_t tag)
{
    for (const Elf64_Dyn *entry = object->dynamic; entry != nullptr && entry->d_tag != DT_NULL;
         entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

void *elf_object_get_dynamic_table(const struct elf_object *object, int64_t tag)
{
    uintptr_t address = elf_object_get_dynamic_value(object, tag);
    if (address == 0)
        return nullptr;
    /* glibc adds the load bias to the entries of a writable dynamic section; musl never does. */
    void *relocated = elf_object_get_pointer(object, address - object->base);
    return elf_object_find_segment(object, PT_LOAD, relocated) != nullptr
               ? relocated
               : elf_object_get_pointer(object, address);
}

static int on_loaded_object(struct dl_phdr_info *info, size_t, void *context)
{
    struct visit_state *state = context;
    const char *last_slash = strrchr(info->dlpi_name, '/');
    struct elf_object object = {.name = last_slash != nullptr ? last_slash + 1 : info->dlpi_name,
                                .base = info->dlpi_addr,
                                .segments = info->dlpi_phdr,
                                .segment_count = info->dlpi_phnum,
                                .serial = state->index++ + info->dlpi_subs};
    const Elf64_Phdr *dynamic = elf_object_find_segment(&object, PT_DYNAMIC, nullptr);
    if (dynamic != nullptr)
        object.dynamic = elf_object_get_pointer(&object, dynamic->p_vaddr);
    object.symbols = elf_object_get_dynamic_table(&object, DT_SYMTAB);
    object.strings = elf_object_get_dynamic_table(&object, DT_STRTAB);
    object.gnu_hash = elf_object_get_dynamic_table(&object, DT_GNU_HASH);
    object.versions = elf_object_get_dynamic_table(&object, DT_VERSYM);
    size_t soname_offset = elf_object_get_dynamic_value(&object, DT_SONAME);
    if (soname_offset != 0 && object.strings != nullptr)
        object.name = object.strings + soname_offset;
    state->visit(&object, state->context);
    return 0;
}

void elf_objects_visit(elf_object_visitor *visit, void *context)
{
    dl_iterate_phdr(on_loaded_object, &(struct visit_state){.visit = visit, .context = context});
}

static const uint32_t *get_buckets(const struct gnu_hash_table *table)
{
    return (const void *)(table->bloom_words + table->bloom_word_count);
}

static bool is_last_in_chain(const struct gnu_hash_table *table, size_t symbol_index)
{
    return (get_buckets(table)[table->bucket_count + symbol_index - table->first_symbol] & 1) != 0;
}

/* Returns the index after the last symbol of the chain that starts at `index`. */
static size_t find_chain_end(const struct gnu_hash_table *table, size_t index)
{
    while (!is_last_in_chain(table, index))
        index++;
    return index + 1;
}

size_t elf_object_count_symbols(const struct elf_object *object)
{
    const uint32_t *sysv_hash = elf_object_get_dynamic_table(object, DT_HASH);
    if (sysv_hash != nullptr)
        return sysv_hash[1];
    const struct gnu_hash_table *table = (const void *)object->gnu_hash;
    if (table == nullptr)
        return 0;
    uint32_t last_chain = 0;
    for (size_t i = 0; i < table->bucket_count; i++)
        last_chain = MAX(last_chain, get_buckets(table)[i]);
    return last_chain == 0 ? table->first_symbol : find_chain_end(table, last_chain);
}

static void *find_function_in_range(const struct elf_object *object, const char *name, size_t first,
                                    size_t end)
{
    for (size_t i = first; i < end; i++) {
        const Elf64_Sym *symbol = &object->symbols[i];
        if (elf_symbol_is_function(symbol) &&
            strcmp(object->strings + symbol->st_name, name) == 0 &&
            (object->versions == nullptr || (object->versions[i] & VERSION_IS_HIDDEN) == 0))
            return elf_object_get_pointer(object, symbol->st_value);
    }
    return nullptr;
}

void *elf_object_find_function(const struct elf_object *object, const char *name)
{
    const struct gnu_hash_table *table = (const void *)object->gnu_hash;
    if (table == nullptr || table->bucket_count == 0 || table->bloom_word_count == 0)
        return find_function_in_range(object, name, 0, elf_object_count_symbols(object));
    uint32_t hash = 5381;
    for (const char *character = name; *character != '\0'; character++)
        hash = hash * 33 + (uint8_t)*character;
    uint64_t bloom_word = table->bloom_words[hash / 64 % table->bloom_word_count];
    if ((bloom_word >> hash % 64 & bloom_word >> (hash >> table->bloom_shift) % 64 & 1) == 0)
        return nullptr;
    size_t first = get_buckets(table)[hash % table->bucket_count];
    return first == 0 ? nullptr
                      : find_function_in_range(object, name, first, find_chain_end(table, first));
}

bool elf_object_has_name_prefix(const struct elf_object *object, const char *prefix)
{
    return strncmp(object->name, prefix, strlen(prefix)) == 0;
}

bool elf_object_is_this_library(const struct elf_object *object)
{
    return elf_object_find_segment(object, PT_LOAD, (const void *)on_loaded_object) != nullptr;
}

static bool has_any_name_prefix(const struct elf_object *object, const char *const *prefixes)
{
    while (*prefixes != nullptr && !elf_object_has_name_prefix(object, *prefixes))
        prefixes++;
    return *prefixes != nullptr;
}

bool elf_object_is_libc(const struct elf_object *object)
{
    static const char *const prefixes[] = {"libc.so", "libc.musl-", "ld-musl-", nullptr};
    return has_any_name_prefix(object, prefixes);
}

bool elf_object_is_part_of_libc(const struct elf_object *object)
{
    static const char *const prefixes[] = {
        "ld-linux",        "linux-vdso",       "libpthread.so", "libdl.so",    "librt.so",
        "libanl.so",       "libresolv.so",     "libutil.so",    "libnsl.so.1", "libnss_dns.so",
        "libnss_files.so", "libnss_compat.so", nullptr};
    return elf_object_is_libc(object) || has_any_name_prefix(object, prefixes);
}
