/* tests/preload/modules/libc.c: a module that does its I/O through the C library. */
#include <dlfcn.h>
#include <unistd.h>

ssize_t module_write(int fd, const void *data, size_t len);
int module_close(int fd);
void *module_find_next(const char *name);

ssize_t module_write(int fd, const void *data, size_t len)
{
    return write(fd, data, len);
}

int module_close(int fd)
{
    return close(fd);
}

void *module_find_next(const char *name)
{
    /* A tail call would make RTLD_NEXT relative to this function's caller. */
    void *volatile symbol = dlsym(RTLD_NEXT, name);
    return symbol;
}
