/* tests/preload/symbol_lookup.c: calls that find the C library other than by LD_PRELOAD's search
 * order, and code that is loaded while a connection is on rings. */
#include "wait_methods.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>

ssize_t __write(int fd, const void *data, size_t len);
int __close(int fd);

static const char *get_module_path(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s-%s.so", config.program, name);
    return path;
}

static void *find_symbol(void *handle, const char *name)
{
    REQUIRE(handle != nullptr);
    void *symbol = dlsym(handle, name);
    REQUIRE(symbol != nullptr);
    return symbol;
}

static void expect_ordered_writes(const struct socket_pair *pair, typeof(&write) write_function)
{
    for (int i = 0; i < 20; i++) {
        REQUIRE(write(pair->local, "a", 1) == 1 && write_function(pair->local, "b", 1) == 1);
        REQUIRE(write(pair->local, "c", 1) == 1);
        expect_text(pair->remote, "abc");
    }
}

/* A file that reuses the descriptor's number must receive what is written to it. */
static void expect_effective_close(const struct socket_pair *pair, typeof(&close) close_function)
{
    struct stat status;
    EXPECT_RESULT(close_function(pair->local), 0);
    int file = memfd_create("file", 0);
    while (file >= 0 && file < pair->local)
        file = memfd_create("file", 0);
    REQUIRE(file >= 0 && file == pair->local);
    EXPECT_RESULT(write(file, "secret", 6), 6);
    EXPECT_TRUE(fstat(file, &status) == 0 && status.st_size == 6);
    EXPECT_RESULT(read(pair->remote, &(char){}, 1), 0);
}

static void expect_interception(typeof(&write) write_function, typeof(&close) close_function)
{
    struct socket_pair pair = open_attached_pair();
    expect_ordered_writes(&pair, write_function);
    expect_on_rings(&pair);
    expect_effective_close(&pair, close_function);
}

CASE(functions_from_the_libc_handle_use_rings)
{
    void *libc = dlopen("libc.so.6", RTLD_LAZY);
    expect_interception(find_symbol(libc, "write"), find_symbol(libc, "close"));
}

/* The dynamic linker binds these references before any code of the library runs. */
CASE(aliases_use_rings)
{
    expect_interception(__write, __close);
}

CASE(deeply_bound_module_uses_rings)
{
    void *module = dlopen(get_module_path("libc"), RTLD_LAZY | RTLD_DEEPBIND);
    expect_interception(find_symbol(module, "module_write"), find_symbol(module, "module_close"));
}

/* The module's dlsym(RTLD_NEXT) searches only its own dependencies. */
CASE(functions_from_rtld_next_use_rings)
{
    void *module = dlopen(get_module_path("libc"), RTLD_NOW);
    void *(*find_next)(const char *) = find_symbol(module, "module_find_next");
    EXPECT_TRUE(find_next("module_write") == nullptr);
    expect_interception(find_next("write"), find_next("close"));
}

CASE(harmless_module_leaves_rings_open)
{
    struct socket_pair pair = open_attached_pair();
    for (int i = 0; i < 3; i++)
        REQUIRE(dlclose(dlopen(get_module_path("libc"), RTLD_NOW)) == 0);
    expect_on_rings(&pair);
}

static void expect_process_on_sockets(const struct socket_pair *pair, void *module)
{
    expect_ordered_writes(pair, find_symbol(module, "module_write"));
    expect_on_socket(pair);
    struct socket_pair later = open_pair();
    expect_on_socket(&later);
    expect_effective_close(&later, find_symbol(module, "module_close"));
}

CASE(inline_system_calls_keep_the_process_on_sockets)
{
    void *module = dlopen(get_module_path("inline"), RTLD_NOW);
    struct socket_pair pair = open_pair();
    expect_process_on_sockets(&pair, module);
}

CASE(rings_close_before_the_constructor_of_a_module)
{
    struct socket_pair pair = open_attached_pair();
    char fd_text[16];
    snprintf(fd_text, sizeof fd_text, "%d", pair.local);
    setenv("MODULE_FD", fd_text, 1);
    /* The new module takes the unloaded one's index in the dynamic linker's list. */
    REQUIRE(dlclose(dlopen(get_module_path("libc"), RTLD_NOW)) == 0);
    void *module = dlopen(get_module_path("inline"), RTLD_NOW);
    expect_text(pair.remote, "abc");
    expect_process_on_sockets(&pair, module);
}

CASE(rings_close_for_a_module_without_startup_code)
{
    struct socket_pair pair = open_attached_pair();
    expect_process_on_sockets(&pair, dlopen(get_module_path("bare"), RTLD_NOW));
}

static atomic_bool should_stop;

static long look_up_symbols(struct socket_pair *)
{
    while (!should_stop)
        REQUIRE(dlsym(RTLD_DEFAULT, "write") != nullptr);
    return 0;
}

CASE(child_loads_a_module_while_its_parent_calls_dlsym)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread thread;
    thread_start(&thread, look_up_symbols, &pair);
    for (int i = 0; i < 20; i++) {
        pid_t child = fork_child();
        if (child == 0)
            _exit(dlopen(get_module_path("libc"), RTLD_NOW) == nullptr);
        REQUIRE(wait_for_child(child) == 0);
    }
    should_stop = true;
    thread_join(&thread);
}

#ifdef __GLIBC__
CASE(dlopen_resolves_the_origin_of_its_caller)
{
    EXPECT_TRUE(dlopen("$ORIGIN/preload-calls-libc.so", RTLD_NOW) != nullptr);
}

CASE(rings_close_for_another_namespace)
{
    struct socket_pair pair = open_attached_pair();
    expect_process_on_sockets(&pair, dlmopen(LM_ID_NEWLM, get_module_path("libc"), RTLD_NOW));
}
#endif
