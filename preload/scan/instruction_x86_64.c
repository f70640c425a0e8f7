#include "scan/instruction.h"

#include <string.h>

constexpr int MAX_INSTRUCTION_LEN = 15;

enum x86_register {
    RAX = 0,
    RCX = 1,
    RDX = 2,
    RDI = 7
};

constexpr uint32_t ALL_REGISTERS = 0xffff;
constexpr uint32_t RESULT_REGISTERS = 1U << RAX | 1U << RDX;

enum rex_bit {
    REX_B = 1,
    REX_R = 4,
    REX_W = 8
};

/* What follows each opcode:
 *   .  nothing                b  1 byte           w  2 bytes       e  3 bytes     d  4 bytes
 *   z  2 or 4 bytes           v  2, 4 or 8 bytes  o  an address    m  ModRM
 *   M  ModRM and 1 byte       Z  ModRM and z      g  ModRM, and an immediate if it selects TEST
 *   p  it is a prefix         r  it is REX        V  it is VEX or EVEX
 *   2  it selects another map x  it is invalid */
/* clang-format off */
static const char one_byte_formats[] =
    "mmmmbzxxmmmmbzx2" "mmmmbzxxmmmmbzxx" "mmmmbzpxmmmmbzpx" "mmmmbzpxmmmmbzpx"
    "rrrrrrrrrrrrrrrr" "................" "xxVmppppzZbMxxxx" "bbbbbbbbbbbbbbbb"
    "MZxMmmmmmmmmmmmm" "..........x....." "oooo....bz......" "bbbbbbbbvvvvvvvv"
    "MMw.VVMZe.xx.bxx" "mmmmxxx.mmmmmmmm" "bbbbxxxxddxbxxxx" "pxpp..gg..xx..mm";
static const char two_byte_formats[] =
    "mmmmx.xxxxx.xm.M" "mmmmmmmmmmmmmmmm" "xxxxxxxxmmmmmmmm" "x.x.xxxx2x2xxxxx"
    "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "MMMMmmm.mmmmmmmm"
    "dddddddddddddddd" "mmmmmmmmmmmmmmmm" "...mMmmm..xmMmmm" "mmmmmmmmmmMmmmmm"
    "mmMmMMMm........" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm";

/* The registers that each opcode of the one-byte map writes:
 *   .  none          r  ModRM's reg       m  ModRM's r/m       b  both      a  rax
 *   o  the one in the opcode              *  any, or it depends on more than the opcode */
static const char one_byte_destinations[] =
    "mmrraa**mmrraa**" "mmrraa**mmrraa**" "mmrraa**mmrraa**" "mmrraa**......**"
    "****************" "........oooooooo" "***r****.r.r****" "................"
    "mmmm..bbmmrrmr.m" "********a*******" "aa..****..******" "oooooooooooooooo"
    "mm****mm********" "mmmm************" "****************" "**************m*";
/* clang-format on */

struct encoding {
    unsigned map, opcode, rex;
    bool has_operand_prefix, has_address_prefix, is_vector, has_modrm, has_register_operand;
    unsigned reg, rm, vector_register;
    int64_t immediate;
};

/* Reads VEX, EVEX or XOP. `bytes` points after `prefix`. Returns the number of bytes used. */
static size_t read_vector_prefix(struct encoding *encoding, unsigned prefix, const uint8_t *bytes)
{
    bool is_short = prefix == 0xc5;
    unsigned inverted = ~(unsigned)bytes[0];
    encoding->is_vector = true;
    encoding->rex = inverted >> 5 & (is_short ? REX_R : REX_R | REX_B);
    encoding->map = is_short ? 1 : bytes[0] & (prefix == 0x62 ? 7 : 31);
    encoding->vector_register = ~(unsigned)bytes[is_short ? 0 : 1] >> 3 & 15;
    return is_short ? 1 : prefix == 0x62 ? 3 : 2;
}

static char get_format(unsigned map, unsigned opcode)
{
    switch (map) {
    case 1:
        return two_byte_formats[opcode];
    case 2:
    case 5:
    case 6:
    case 9:
        return 'm';
    case 3:
    case 8:
        return 'M';
    case 10:
        return 'Z';
    default:
        return 'x';
    }
}

/* Reads the prefixes and the opcode, and advances `cursor`. Returns the format. */
static char read_opcode(struct encoding *encoding, const uint8_t **cursor)
{
    const uint8_t *bytes = *cursor;
    char format = one_byte_formats[*bytes];
    for (; (format == 'p' || format == 'r') && bytes - *cursor < MAX_INSTRUCTION_LEN;
         format = one_byte_formats[*++bytes]) {
        encoding->rex = format == 'r' ? *bytes : 0;
        encoding->has_operand_prefix |= *bytes == 0x66;
        encoding->has_address_prefix |= *bytes == 0x67;
    }
    encoding->opcode = *bytes++;
    bool is_xop = encoding->opcode == 0x8f && (*bytes & 31) >= 8;
    if (format == 'V' || format == '2' || is_xop) {
        if (format != '2')
            bytes += read_vector_prefix(encoding, encoding->opcode, bytes);
        else if (two_byte_formats[*bytes] == '2')
            encoding->map = *bytes++ == 0x38 ? 2 : 3;
        else
            encoding->map = 1;
        encoding->opcode = *bytes++;
        format = get_format(encoding->map, encoding->opcode);
    }
    *cursor = bytes;
    return format;
}

/* Returns the length of ModRM, SIB and the displacement. */
static size_t read_modrm(struct encoding *encoding, const uint8_t *bytes)
{
    unsigned mode = bytes[0] >> 6;
    unsigned base = bytes[0] & 7;
    encoding->has_modrm = true;
    encoding->has_register_operand = mode == 3;
    encoding->reg = (bytes[0] >> 3 & 7) | (encoding->rex & REX_R) << 1;
    encoding->rm = base | (encoding->rex & REX_B) << 3;
    if (mode == 3)
        return 1;
    bool has_sib = base == 4;
    bool has_no_base = mode == 0 && (has_sib ? bytes[1] & 7 : base) == 5;
    return (has_sib ? 2U : 1U) + (mode == 1 ? 1 : mode == 2 || has_no_base ? 4 : 0);
}

static size_t get_immediate_len(const struct encoding *encoding, char format)
{
    bool is_64_bit = (encoding->rex & REX_W) != 0;
    size_t operand_len = encoding->has_operand_prefix && !is_64_bit ? 2 : 4;
    switch (format) {
    case 'b':
    case 'M':
        return 1;
    case 'w':
        return 2;
    case 'e':
        return 3;
    case 'd':
        return 4;
    case 'z':
    case 'Z':
        return operand_len;
    case 'v':
        return is_64_bit ? 8 : operand_len;
    case 'o':
        return encoding->has_address_prefix ? 4 : 8;
    case 'g':
        return encoding->reg % 8 > 1 ? 0 : encoding->opcode == 0xf6 ? 1 : operand_len;
    default:
        return 0;
    }
}

static int64_t read_signed(const uint8_t *bytes, size_t len)
{
    int64_t value = len > 0 && bytes[len - 1] >= 0x80 ? -1 : 0;
    memcpy(&value, bytes, len);
    return value;
}

/* Without REX, the byte registers 4 to 7 are the second bytes of registers 0 to 3. */
static uint32_t get_register_mask(const struct encoding *encoding, unsigned number)
{
    unsigned opcode = encoding->opcode;
    bool is_byte = encoding->map != 0   ? encoding->map == 1 && opcode >> 4 == 0x9
                   : opcode >> 4 == 0x5 ? false
                   : opcode >> 4 == 0xb ? opcode < 0xb8
                                        : opcode % 2 == 0;
    return 1U << (is_byte && encoding->rex == 0 ? number % 4 : number);
}

static uint32_t get_rm_mask(const struct encoding *encoding)
{
    return encoding->has_register_operand ? get_register_mask(encoding, encoding->rm) : 0;
}

static uint32_t get_one_byte_writes(const struct encoding *encoding)
{
    unsigned opcode = encoding->opcode;
    unsigned extension = encoding->reg % 8;
    bool is_compare = opcode >= 0x80 && opcode <= 0x83 && extension == 7;
    bool is_nop = opcode == 0x90 && (encoding->rex & REX_B) == 0;
    if (is_compare || is_nop || opcode == 0xe9 || opcode == 0xeb || opcode == 0xc3)
        return 0;
    if (opcode == 0xf6 || opcode == 0xf7) /* TEST, NOT and NEG, or MUL and DIV */
        return extension < 2 ? 0 : extension < 4 ? get_rm_mask(encoding) : RESULT_REGISTERS;
    if (opcode == 0xe8 || (opcode == 0xff && extension == 2))
        return RESULT_REGISTERS;
    if (opcode == 0xff) /* INC and DEC, or JMP and PUSH */
        return extension < 2 ? get_rm_mask(encoding) : 0;
    switch (one_byte_destinations[opcode]) {
    case '.':
        return 0;
    case 'a':
        return 1U << RAX;
    case 'o':
        return get_register_mask(encoding, opcode % 8 | (encoding->rex & REX_B) << 3);
    case 'r':
        return get_register_mask(encoding, encoding->reg);
    case 'm':
        return get_rm_mask(encoding);
    case 'b':
        return get_register_mask(encoding, encoding->reg) | get_rm_mask(encoding);
    default:
        return ALL_REGISTERS;
    }
}

static uint32_t get_extended_writes(const struct encoding *encoding)
{
    uint32_t operands = 1U << encoding->reg | get_rm_mask(encoding) |
                        (encoding->is_vector ? 1U << encoding->vector_register : 0);
    if (encoding->map != 1) /* PCMPESTRI and PCMPISTRI write rcx */
        return operands | 1U << RCX;
    switch (encoding->opcode) {
    case 0x05:
        return 1U << RAX;
    case 0x10 ... 0x1f: /* vector moves, prefetches, and NOP */
    case 0x28 ... 0x29:
    case 0x51 ... 0x77: /* vector arithmetic */
    case 0x7f ... 0x8f: /* a vector store, and the branches */
    case 0xd6:
    case 0xef:
        return 0;
    case 0xb0 ... 0xb1: /* CMPXCHG */
        return get_rm_mask(encoding) | 1U << RAX;
    case 0x01: /* XGETBV and others */
    case 0xc7: /* CMPXCHG16B and others */
        return ALL_REGISTERS;
    default:
        return encoding->has_modrm ? operands : ALL_REGISTERS;
    }
}

static void classify_one_byte(const struct encoding *encoding, struct instruction *instruction)
{
    unsigned opcode = encoding->opcode;
    bool is_full_width = !encoding->has_operand_prefix;
    bool is_register = encoding->has_register_operand;
    if (opcode >> 4 == 0x7 || opcode == 0xe9 || opcode == 0xeb) {
        instruction->kind = opcode >> 4 == 0x7 ? INSTRUCTION_BRANCH : INSTRUCTION_JUMP;
        instruction->operand = instruction->len + encoding->immediate;
    } else if (opcode == 0xc3 || (opcode == 0xff && encoding->reg % 8 == 4)) {
        instruction->kind = INSTRUCTION_EXIT;
    } else if (is_full_width && (opcode >> 3 == 0xb8 >> 3 || (opcode == 0xc7 && is_register))) {
        instruction->kind = INSTRUCTION_SET;
        instruction->operand = encoding->immediate;
    } else if (is_full_width && (opcode == 0x31 || opcode == 0x33) && is_register &&
               encoding->reg == encoding->rm) { /* XOR with itself */
        instruction->kind = INSTRUCTION_SET;
    } else if (is_full_width && (opcode == 0x89 || opcode == 0x8b || opcode == 0x63)) {
        instruction->kind = is_register ? INSTRUCTION_COPY : INSTRUCTION_LOAD;
        instruction->operand = opcode == 0x89 ? encoding->reg : encoding->rm;
    } else if (opcode >> 3 == 0x58 >> 3) { /* POP */
        instruction->kind = INSTRUCTION_LOAD;
    }
}

static struct instruction decode_instruction(const uint8_t *code, const uint8_t *end)
{
    /* The decoder checks the length only at the end, so it reads up to this many bytes. */
    uint8_t padded[3 * MAX_INSTRUCTION_LEN];
    size_t available_len = (size_t)(end - code);
    if (available_len < sizeof padded) {
        memset(padded, 0, sizeof padded);
        code = memcpy(padded, code, available_len);
    }

    struct encoding encoding = {};
    const uint8_t *cursor = code;
    char format = read_opcode(&encoding, &cursor);
    if (format == 'm' || format == 'M' || format == 'Z' || format == 'g')
        cursor += read_modrm(&encoding, cursor);
    size_t immediate_len = get_immediate_len(&encoding, format);
    size_t len = (size_t)(cursor - code) + immediate_len;
    if (format == 'x' || len > MAX_INSTRUCTION_LEN || len > available_len)
        return (struct instruction){INSTRUCTION_INVALID, 1, ALL_REGISTERS, 0};
    if (code[0] == 0 && code[1] == 0) /* an ADD that no compiler emits, and the commonest data */
        return (struct instruction){INSTRUCTION_INVALID, 2, ALL_REGISTERS, 0};
    encoding.immediate = read_signed(cursor, immediate_len);

    struct instruction instruction = {.len = (uint8_t)len};
    if (encoding.map == 0) {
        instruction.written_registers = get_one_byte_writes(&encoding);
        classify_one_byte(&encoding, &instruction);
        return instruction;
    }
    instruction.written_registers = get_extended_writes(&encoding);
    if (encoding.map == 1 && encoding.opcode == 0x05 && len == 2) {
        instruction.kind = INSTRUCTION_SYSCALL;
    } else if (format == 'd') {
        instruction.kind = INSTRUCTION_BRANCH;
        instruction.operand = instruction.len + encoding.immediate;
    }
    return instruction;
}

/* Compares 64 positions at a time, which is several times faster than memmem(). */
static const uint8_t *find_syscall_bytes(const uint8_t *code, const uint8_t *end)
{
    typedef uint8_t byte_vector [[gnu::vector_size(16), gnu::aligned(1), gnu::may_alias]];
    typedef uint64_t word_vector [[gnu::vector_size(16)]];
    for (; end - code > 64; code += 64) {
        const byte_vector *first = (const void *)code;
        const byte_vector *second = (const void *)(code + 1);
        word_vector matches = (word_vector)(((first[0] == 0x0f) & (second[0] == 0x05)) |
                                            ((first[1] == 0x0f) & (second[1] == 0x05)) |
                                            ((first[2] == 0x0f) & (second[2] == 0x05)) |
                                            ((first[3] == 0x0f) & (second[3] == 0x05)));
        if ((matches[0] | matches[1]) != 0)
            break;
    }
    return memmem(code, (size_t)(end - code), "\x0f\x05", 2);
}

const struct instruction_set instruction_set_x86_64 = {.decode = decode_instruction,
                                                       .find_syscall_bytes = find_syscall_bytes,
                                                       .number_register = RAX,
                                                       .first_argument_register = RDI};
