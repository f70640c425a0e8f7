#include "scan/instruction.h"

#include <string.h>

constexpr int INSTRUCTION_LEN = 4;
constexpr uint32_t SVC_0 = 0xd4000001;
constexpr unsigned ZERO_REGISTER = 31;
constexpr uint32_t RESULT_REGISTERS = 0x3; /* x0 and x1 */

static uint32_t read_word(const uint8_t *code)
{
    uint32_t word = 0;
    memcpy(&word, code, sizeof word);
    return word;
}

/* Returns the byte offset in the signed field of `width` bits from `first_bit`. */
static int64_t get_branch_offset(uint32_t word, unsigned first_bit, unsigned width)
{
    int64_t sign_bit = INT64_C(1) << (width - 1);
    return (((word >> first_bit & (2 * sign_bit - 1)) ^ sign_bit) - sign_bit) * INSTRUCTION_LEN;
}

static struct instruction make_instruction(enum instruction_kind kind, uint32_t written_registers,
                                           int64_t operand)
{
    return (struct instruction){kind, INSTRUCTION_LEN, written_registers, operand};
}

static struct instruction decode_branch_or_system(uint32_t word)
{
    if (word == SVC_0)
        return make_instruction(INSTRUCTION_SYSCALL, 1, 0);
    if (word >> 26 == 0x05) /* B */
        return make_instruction(INSTRUCTION_JUMP, 0, get_branch_offset(word, 0, 26));
    if (word >> 24 == 0x54 || (word >> 25 & 0x3f) == 0x1a) /* B.cond, CBZ and CBNZ */
        return make_instruction(INSTRUCTION_BRANCH, 0, get_branch_offset(word, 5, 19));
    if ((word >> 25 & 0x3f) == 0x1b) /* TBZ and TBNZ */
        return make_instruction(INSTRUCTION_BRANCH, 0, get_branch_offset(word, 5, 14));
    bool is_indirect = word >> 25 == 0x6b;
    if (word >> 26 == 0x25 || (is_indirect && (word >> 21 & 7) == 1)) /* BL and BLR */
        return make_instruction(INSTRUCTION_OTHER, RESULT_REGISTERS, 0);
    return is_indirect ? make_instruction(INSTRUCTION_EXIT, 0, 0)
                       : make_instruction(INSTRUCTION_OTHER, 1U << (word & 31), 0);
}

static struct instruction decode_load_or_store(uint32_t word)
{
    uint32_t first = 1U << (word & 31);
    uint32_t base = 1U << (word >> 5 & 31);
    uint32_t second = 1U << (word >> 10 & 31);
    bool is_vector = (word >> 26 & 1) != 0;
    if ((word & 0x3b000000) == 0x39000000) { /* one register, at an unsigned offset */
        bool is_load = !is_vector && (word >> 22 & 3) != 0;
        return make_instruction(INSTRUCTION_LOAD, is_load ? first : 0, 0);
    }
    if ((word & 0x3a000000) == 0x28000000) { /* a pair */
        bool is_load = !is_vector && (word >> 22 & 1) != 0;
        bool writes_base = (word >> 23 & 1) != 0;
        return make_instruction(INSTRUCTION_LOAD,
                                (is_load ? first | second : 0) | (writes_base ? base : 0), 0);
    }
    return make_instruction(INSTRUCTION_LOAD, first | base | second | 1U << (word >> 16 & 31), 0);
}

static struct instruction decode_instruction(const uint8_t *code, const uint8_t *end)
{
    uint32_t word = end - code >= INSTRUCTION_LEN ? read_word(code) : 0;
    uint32_t destination = 1U << (word & 31);
    if (word >> 16 == 0) /* UDF */
        return make_instruction(INSTRUCTION_INVALID, UINT32_MAX, 0);
    if ((word & 0x7fe00000) == 0x52800000) /* MOVZ without a shift */
        return make_instruction(INSTRUCTION_SET, destination, word >> 5 & 0xffff);
    if ((word & 0x7fe0ffe0) == 0x2a0003e0) { /* MOV from a register */
        unsigned source = word >> 16 & 31;
        return source == ZERO_REGISTER ? make_instruction(INSTRUCTION_SET, destination, 0)
                                       : make_instruction(INSTRUCTION_COPY, destination, source);
    }
    if ((word >> 26 & 7) == 5)
        return decode_branch_or_system(word);
    if ((word & 0x0a000000) == 0x08000000)
        return decode_load_or_store(word);
    return make_instruction(INSTRUCTION_OTHER, destination, 0);
}

static const uint8_t *find_syscall_bytes(const uint8_t *code, const uint8_t *end)
{
    /* memchr() skips to the last byte of the instruction, which is rare in other ones. */
    for (const uint8_t *last = code;
         last < end && (last = memchr(last, SVC_0 >> 24, (size_t)(end - last))) != nullptr;
         last++) {
        if (last - code >= INSTRUCTION_LEN - 1 && (uintptr_t)(last + 1) % INSTRUCTION_LEN == 0 &&
            read_word(last + 1 - INSTRUCTION_LEN) == SVC_0)
            return last + 1 - INSTRUCTION_LEN;
    }
    return nullptr;
}

const struct instruction_set instruction_set_arm64 = {.decode = decode_instruction,
                                                      .find_syscall_bytes = find_syscall_bytes,
                                                      .number_register = 8,
                                                      .first_argument_register = 0};
