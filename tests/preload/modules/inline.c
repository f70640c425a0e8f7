/* tests/preload/modules/inline.c: a module that does its I/O by inline system calls. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t module_write(int fd, const void *data, size_t len);
int module_close(int fd);

static long call_kernel(long number, long first, const void *second, size_t third)
{
#ifdef __x86_64__
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number;
    register long x0 __asm__("x0") = first;
    register const void *x1 __asm__("x1") = second;
    register size_t x2 __asm__("x2") = third;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#endif
}

ssize_t module_write(int fd, const void *data, size_t len)
{
    return call_kernel(SYS_write, fd, data, len);
}

int module_close(int fd)
{
    return (int)call_kernel(SYS_close, fd, nullptr, 0);
}

/* Writes "abc" to the descriptor in MODULE_FD, if that is set. */
[[gnu::constructor]] static void write_greeting(void)
{
    const char *text = getenv("MODULE_FD");
    if (text == nullptr)
        return;
    int fd = (int)strtol(text, nullptr, 10);
    if (write(fd, "a", 1) != 1 || module_write(fd, "b", 1) != 1 || write(fd, "c", 1) != 1)
        abort();
}
