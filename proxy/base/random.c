#include "base/random.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

void random_fill_bytes(void *out, size_t len)
{
    for (size_t offset = 0; offset < len;) {
        ssize_t read_len = getrandom((uint8_t *)out + offset, len - offset, 0);
        if (read_len > 0)
            offset += (size_t)read_len;
        else if (errno != EINTR)
            abort();
    }
}

uint32_t random_add_jitter(uint32_t value)
{
    uint32_t noise = 0;
    random_fill_bytes(&noise, sizeof noise);
    return value - value / 4 + noise % (value / 2 + 1);
}
