/* The parser reads only within its input, and the interpreter's path ends there too. */
#include "cli/elf_file.h"
#include "fuzz.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct elf_file elf;
    if (!elf_file_parse(data, size, &elf) || elf.interpreter == nullptr)
        return 0;
    const uint8_t *start = (const uint8_t *)elf.interpreter;
    fuzz_require(start >= data && start + strlen(elf.interpreter) < data + size);
    return 0;
}
