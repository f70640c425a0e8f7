/* preload/scan/instruction.h: decodes as much of a machine instruction as it takes to follow
 * constants through general-purpose registers. All functions are pure. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum instruction_kind : uint8_t {
    INSTRUCTION_OTHER,
    INSTRUCTION_INVALID, /* or not found in applications, which suggests data */
    INSTRUCTION_SYSCALL,
    INSTRUCTION_SET,    /* sets its register to `operand` */
    INSTRUCTION_COPY,   /* copies the register with the number `operand` to its register */
    INSTRUCTION_LOAD,   /* loads its register from memory */
    INSTRUCTION_BRANCH, /* may continue `operand` bytes from its own start */
    INSTRUCTION_JUMP,   /* always does */
    INSTRUCTION_EXIT    /* a return or an indirect jump */
};

struct instruction {
    enum instruction_kind kind;
    uint8_t len; /* at least 1 */
    /* Bit N is set if it may write register N. For a call these are only its results, because no
     * later instruction reads a register that the call clobbers. */
    uint32_t written_registers;
    int64_t operand;
};

struct instruction_set {
    /* Decodes the instruction at `code`, which is below `end`. Never reads from `end` on. */
    struct instruction (*decode)(const uint8_t *code, const uint8_t *end);
    /* Returns the first address in [code, end) that holds the bytes of a system call instruction,
     * or nullptr. They may be part of another instruction, or data. */
    const uint8_t *(*find_syscall_bytes)(const uint8_t *code, const uint8_t *end);
    unsigned number_register, first_argument_register;
};

extern const struct instruction_set instruction_set_x86_64, instruction_set_arm64;
