/* cli/elf_file.h: parses an ELF program in memory. The content is untrusted, so every access is
 * bounds-checked. No I/O. */
#pragma once
#include "base/util.h"

/* Borrows from the content. */
struct elf_file {
    uint8_t word_class, byte_order; /* EI_CLASS and EI_DATA */
    uint16_t machine;               /* e_machine, in the file's byte order */

    /* These are zero unless the file has the word size and byte order of this program. */
    const char *interpreter; /* the dynamic loader's path; nullptr in a static program */
    bool has_go_runtime;
    bool needs_asan_runtime; /* it is dynamically linked with GCC's or clang's */
};

/* Returns false if `data` is not ELF, or if its program headers are malformed. Malformed section
 * headers are ignored, as by the kernel. */
[[nodiscard]] bool elf_file_parse(const void *data, size_t len, struct elf_file *out);

bool elf_file_has_same_architecture(const struct elf_file *a, const struct elf_file *b);
