#include "cli/elf_file.h"

#include "base/cursor.h"

#include <elf.h>
#include <link.h>

constexpr uint8_t NATIVE_CLASS = sizeof(void *) == 8 ? ELFCLASS64 : ELFCLASS32;
constexpr uint8_t NATIVE_BYTE_ORDER = BYTE_ORDER == LITTLE_ENDIAN ? ELFDATA2LSB : ELFDATA2MSB;

/* Go's linker writes this at the start of the section .go.buildinfo, at an aligned address. */
constexpr char GO_BUILD_INFO_MAGIC[] = "\xff Go buildinf:";
constexpr size_t GO_BUILD_INFO_ALIGNMENT = 16;

/* Returns the `len` bytes at `offset` of `file`, or an empty, failed cursor if out of bounds. */
static struct cursor get_range(struct cursor file, uint64_t offset, uint64_t len)
{
    (void)cursor_read_bytes(&file, offset);
    const uint8_t *bytes = cursor_read_bytes(&file, len);
    return file.failed ? (struct cursor){.failed = true} : cursor_from_bytes(bytes, len);
}

static bool contains_string(struct cursor range, const char *text)
{
    return range.remaining > 0 &&
           memmem(range.next, range.remaining, text, strlen(text)) != nullptr;
}

/* Searches a segment, since a stripped program may have no section headers. */
static bool has_go_build_info(struct cursor content, uint64_t address)
{
    (void)cursor_read_bytes(&content, -address % GO_BUILD_INFO_ALIGNMENT);
    for (const uint8_t *block;
         (block = cursor_read_bytes(&content, GO_BUILD_INFO_ALIGNMENT)) != nullptr;)
        if (memcmp(block, GO_BUILD_INFO_MAGIC, sizeof GO_BUILD_INFO_MAGIC - 1) == 0)
            return true;
    return false;
}

static bool parse_segments(struct cursor file, const ElfW(Ehdr) * header, struct elf_file *out)
{
    ElfW(Phdr) segment;
    struct cursor table = get_range(file, header->e_phoff, header->e_phnum * sizeof segment);
    if (table.failed || header->e_phentsize != sizeof segment)
        return false;
    size_t searched_bytes = 0; /* bounds the time for overlapping segments */
    while (table.remaining > 0) {
        cursor_copy_bytes(&table, &segment, sizeof segment);
        struct cursor content = get_range(file, segment.p_offset, segment.p_filesz);
        if (segment.p_type == PT_INTERP && out->interpreter == nullptr) {
            if (content.next == nullptr ||
                strnlen((const char *)content.next, content.remaining) == content.remaining)
                return false;
            out->interpreter = (const char *)content.next;
        } else if (segment.p_type == PT_LOAD && (segment.p_flags & PF_W) != 0 &&
                   searched_bytes < file.remaining) {
            searched_bytes += content.remaining;
            out->has_go_runtime |= has_go_build_info(content, segment.p_vaddr);
        }
    }
    return true;
}

/* Returns the string table that has the names of the needed libraries, or an empty cursor. */
static struct cursor find_dynamic_strings(struct cursor file, const ElfW(Ehdr) * header)
{
    ElfW(Shdr) section;
    struct cursor table = get_range(file, header->e_shoff, header->e_shnum * sizeof section);
    while (table.remaining > 0) {
        cursor_copy_bytes(&table, &section, sizeof section);
        if (section.sh_type == SHT_STRTAB && (section.sh_flags & SHF_ALLOC) != 0)
            return get_range(file, section.sh_offset, section.sh_size);
    }
    return table;
}

bool elf_file_parse(const void *data, size_t len, struct elf_file *out)
{
    const struct cursor file = cursor_from_bytes(data, len);
    ElfW(Ehdr) header;
    cursor_copy_bytes(&(struct cursor){.next = data, .remaining = len}, &header, sizeof header);
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
        return false;
    *out = (struct elf_file){.word_class = header.e_ident[EI_CLASS],
                             .byte_order = header.e_ident[EI_DATA],
                             .machine = header.e_machine};
    if (out->word_class != NATIVE_CLASS || out->byte_order != NATIVE_BYTE_ORDER)
        return true;
    struct cursor strings = find_dynamic_strings(file, &header);
    out->needs_asan_runtime =
        contains_string(strings, "libasan.so") || contains_string(strings, "libclang_rt.asan");
    return parse_segments(file, &header, out);
}

bool elf_file_has_same_architecture(const struct elf_file *a, const struct elf_file *b)
{
    return a->word_class == b->word_class && a->byte_order == b->byte_order &&
           a->machine == b->machine;
}
