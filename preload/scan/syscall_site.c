#include "scan/syscall_site.h"

#include "scan/instruction.h"

#include <string.h>
#include <sys/param.h>

#if defined(__x86_64__)
static const struct instruction_set *const native = &instruction_set_x86_64;
#elif defined(__aarch64__)
static const struct instruction_set *const native = &instruction_set_arm64;
#else
static const struct instruction_set *const native = nullptr;
#endif

/* A decoder that starts inside an x86 instruction finds the true boundaries within a few
 * instructions. It starts this far before a site if the function starts earlier, or is unknown. */
constexpr ptrdiff_t RESYNCHRONIZATION_BYTES = 256;

/* Outside of any known function, this many bytes before a site must be valid instructions. */
constexpr ptrdiff_t VALID_CODE_BYTES = 48;

constexpr int64_t MAX_SYSCALL_NUMBER = 1023;
constexpr size_t MAX_SEARCHED_USES = 64;

struct code_range {
    const uint8_t *start, *end;
};

/* The only layout of .eh_frame_hdr that linkers emit. Offsets are from the start of the header. */
struct unwind_index {
    uint8_t version, frame_encoding, count_encoding, entry_encoding;
    int32_t frame_offset;
    uint32_t entry_count;
    struct {
        int32_t function_offset, description_offset;
    } entries[];
};

/* Finds the function that contains `address` in the unwind table, which stripping keeps. */
static bool find_function(const struct elf_object *object, const uint8_t *address,
                          struct code_range *function)
{
    const Elf64_Phdr *segment = elf_object_find_segment(object, PT_GNU_EH_FRAME, nullptr);
    if (segment == nullptr || segment->p_memsz < sizeof(struct unwind_index))
        return false;
    const uint8_t *header = elf_object_get_pointer(object, segment->p_vaddr);
    if (elf_object_find_segment(object, PT_LOAD, header) == nullptr ||
        memcmp(header, "\x01\x1b\x03\x3b", 4) != 0)
        return false;
    const struct unwind_index *index = (const void *)header;
    size_t low = 0;
    for (size_t high = index->entry_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (index->entries[middle].function_offset <= address - header)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == 0)
        return false;

    /* The function's start and length follow the description's length and its CIE pointer. */
    const uint8_t *start = header + index->entries[low - 1].function_offset;
    const uint8_t *start_field = header + index->entries[low - 1].description_offset + 8;
    int32_t fields[2];
    if (elf_object_find_segment(object, PT_LOAD, start_field) == nullptr)
        return false;
    memcpy(fields, start_field, sizeof fields);
    if (fields[0] != start - start_field || address - start >= fields[1])
        return false;
    *function = (struct code_range){start, start + fields[1]};
    return true;
}

static bool is_syscall_instruction(struct code_range code, const uint8_t *address)
{
    const uint8_t *cursor = address - MIN(address - code.start, RESYNCHRONIZATION_BYTES);
    while (cursor < address)
        cursor += native->decode(cursor, code.end).len;
    return cursor == address && native->decode(cursor, code.end).kind == INSTRUCTION_SYSCALL;
}

/* The value of a register just before the instruction at `address`. */
struct register_use {
    const uint8_t *address;
    unsigned register_number;
};

/* The instructions that fall through to a use without writing its register. */
struct live_range {
    const uint8_t *start;
    /* The write just before `start`. If a jump or the start of the code is there, it is nullptr. */
    const uint8_t *definition_address;
    struct instruction definition;
};

static struct live_range find_live_range(struct code_range code, struct register_use use)
{
    struct live_range range = {.start = code.start};
    for (const uint8_t *cursor = code.start; cursor < use.address;) {
        struct instruction instruction = native->decode(cursor, code.end);
        const uint8_t *next = cursor + instruction.len;
        if (instruction.kind == INSTRUCTION_JUMP || instruction.kind == INSTRUCTION_EXIT)
            range = (struct live_range){.start = next};
        else if ((instruction.written_registers >> use.register_number & 1) != 0)
            range = (struct live_range){next, cursor, instruction};
        cursor = next;
    }
    return range;
}

/* A backward search of the control flow graph for the definitions that reach a use. */
struct value_search {
    struct code_range code;
    struct register_use uses[MAX_SEARCHED_USES];
    size_t use_count;
    int64_t value; /* of the constants found so far */
};

static bool add_use(struct value_search *search, const uint8_t *address, unsigned register_number)
{
    for (size_t i = 0; i < search->use_count; i++)
        if (search->uses[i].address == address &&
            search->uses[i].register_number == register_number)
            return true;
    if (search->use_count == MAX_SEARCHED_USES)
        return false;
    search->uses[search->use_count++] = (struct register_use){address, register_number};
    return true;
}

static bool follow_definition(struct value_search *search, const struct live_range *range)
{
    int64_t operand = range->definition.operand;
    if (range->definition.kind == INSTRUCTION_COPY)
        return add_use(search, range->definition_address, (unsigned)operand);
    if (range->definition.kind != INSTRUCTION_SET || operand < 0 ||
        (search->value != SYSCALL_VALUE_UNKNOWN && search->value != operand))
        return false;
    search->value = operand;
    return true;
}

/* Follows each path to `use` one step back. Returns false if the value is not one constant. */
static bool follow_use(struct value_search *search, struct register_use use)
{
    struct live_range range = find_live_range(search->code, use);
    bool has_predecessor = range.definition_address != nullptr;
    if (range.start == search->code.start ||
        (has_predecessor && !follow_definition(search, &range)))
        return false;
    for (const uint8_t *cursor = search->code.start; cursor < search->code.end;) {
        struct instruction instruction = native->decode(cursor, search->code.end);
        bool enters_range =
            (instruction.kind == INSTRUCTION_BRANCH || instruction.kind == INSTRUCTION_JUMP) &&
            instruction.operand >= range.start - cursor &&
            instruction.operand <= use.address - cursor &&
            (cursor < range.start || cursor > use.address);
        if (enters_range && !add_use(search, cursor, use.register_number))
            return false;
        has_predecessor |= enters_range;
        cursor += instruction.len;
    }
    return has_predecessor; /* otherwise only an indirect jump leads here */
}

static int64_t find_register_value(struct code_range code, const uint8_t *address,
                                   unsigned register_number)
{
    struct value_search search = {.code = code, .value = SYSCALL_VALUE_UNKNOWN};
    add_use(&search, address, register_number);
    for (size_t i = 0; i < search.use_count; i++)
        if (!follow_use(&search, search.uses[i]))
            return SYSCALL_VALUE_UNKNOWN;
    return search.value;
}

/* An executable segment may also hold data, and code may lack unwind information. Bytes there count
 * as a system call only after valid instructions that move a plausible number into place. */
static bool is_plausible_code(struct code_range code, const uint8_t *address)
{
    struct live_range range =
        find_live_range(code, (struct register_use){address, native->number_register});
    if (range.definition_address == nullptr || address - range.start > VALID_CODE_BYTES)
        return false;
    if (range.definition.kind == INSTRUCTION_SET)
        return (uint64_t)range.definition.operand <= MAX_SYSCALL_NUMBER;
    for (const uint8_t *cursor = code.start; cursor < address;) {
        struct instruction instruction = native->decode(cursor, code.end);
        if (instruction.kind == INSTRUCTION_INVALID && address - cursor <= VALID_CODE_BYTES)
            return false;
        cursor += instruction.len;
    }
    return range.definition.kind == INSTRUCTION_COPY || range.definition.kind == INSTRUCTION_LOAD;
}

static bool analyze_site(const struct elf_object *object, struct code_range segment,
                         struct syscall_site *site)
{
    const uint8_t *address = site->instruction;
    struct code_range code = {address - MIN(address - segment.start, RESYNCHRONIZATION_BYTES),
                              address + MIN(segment.end - address, RESYNCHRONIZATION_BYTES)};
    bool is_in_function = find_function(object, address, &code);
    code = (struct code_range){MAX(code.start, segment.start), MIN(code.end, segment.end)};
    if (!is_syscall_instruction(code, address) ||
        (!is_in_function && !is_plausible_code(code, address)))
        return false;
    site->number = find_register_value(code, address, native->number_register);
    site->first_argument = find_register_value(code, address, native->first_argument_register);
    return true;
}

bool syscall_sites_visit(const struct elf_object *object, syscall_site_visitor *visit,
                         void *context)
{
    for (size_t i = 0; i < object->segment_count; i++) {
        const Elf64_Phdr *header = &object->segments[i];
        if (header->p_type != PT_LOAD || (header->p_flags & PF_X) == 0)
            continue;
        if (native == nullptr || (header->p_flags & PF_R) == 0)
            return false;
        const uint8_t *start = elf_object_get_pointer(object, header->p_vaddr);
        struct code_range segment = {start, start + header->p_filesz};
        for (const uint8_t *cursor = start;
             (cursor = native->find_syscall_bytes(cursor, segment.end)) != nullptr; cursor++) {
            struct syscall_site site = {.instruction = cursor};
            if (analyze_site(object, segment, &site))
                visit(&site, context);
        }
    }
    return true;
}
