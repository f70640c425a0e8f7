/* preload/intercept/sanitizer_options.c: lets a program that uses AddressSanitizer start. */

/* The runtime calls this before any constructor. By default it exits unless it is the first library
 * that was loaded, which matters only if an earlier one replaces malloc(). This one does not. */
[[gnu::visibility("default")]] const char *
get_asan_default_options(void) __asm__("__asan_default_options");

const char *get_asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
