/* cli/exec.c: the exec command, which runs a program with the preload library. */
#include "base/file.h"
#include "cli/commands.h"
#include "cli/library_path.h"
#include "cli/program.h"
#include "config/config.h"

#include <errno.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

constexpr char PROXY_USER[] = "sidelane"; /* as in the systemd unit */

/* execve() refuses a variable of 128 KiB, so a longer list goes in a file. */
constexpr size_t INLINE_RANGES_MAX_BYTES = KIB(96);

/* The shell's exit statuses. */
constexpr int EXIT_CANNOT_RUN = 126;
constexpr int EXIT_NOT_FOUND = 127;

/* Appends `item` to the list in the environment variable `name`. */
static bool append_to_variable(const char *name, char separator, const char *item,
                               struct error *err)
{
    const char *existing = getenv(name);
    struct buffer list = {};
    if (existing != nullptr && existing[0] != '\0')
        buffer_printf(&list, "%s%c", existing, separator);
    buffer_printf(&list, "%s", item);
    bool ok = !list.failed && setenv(name, buffer_get_string(&list), 1) == 0;
    buffer_free(&list);
    return ok || error_set(err, ENOMEM, "cannot set %s", name);
}

static bool variable_contains(const char *name, const char *text)
{
    const char *value = getenv(name);
    return value != nullptr && strstr(value, text) != nullptr;
}

/* The library goes last, so that it sees the calls that other preloaded libraries forward. */
static bool add_to_ld_preload(struct error *err)
{
    char library[PATH_MAX];
    if (!library_path_find(LIBRARY_NAME, library, err))
        return false;
    if (strpbrk(library, " :") != nullptr)
        return error_set(err, 0, "LD_PRELOAD cannot name %s, which has a space or a colon",
                         library);
    return variable_contains("LD_PRELOAD", LIBRARY_NAME) ||
           append_to_variable("LD_PRELOAD", ':', library, err);
}

/* The library's __asan_default_options() sets this too, but a program may define its own. */
static bool disable_asan_link_order_check(struct error *err)
{
    return variable_contains("ASAN_OPTIONS", "verify_asan_link_order") ||
           append_to_variable("ASAN_OPTIONS", ':', "verify_asan_link_order=0", err);
}

static void export_proxy_uid(void)
{
    const struct passwd *user = getpwnam(PROXY_USER);
    char uid[16];
    if (user == nullptr)
        return;
    snprintf(uid, sizeof uid, "%u", (unsigned)user->pw_uid);
    setenv("SIDELANE_UID", uid, 0);
}

/* Descendants read the file too, so it is never deleted. Its name depends on its content, so that
 * repeated commands share one. */
static bool export_ranges_in_file(const struct buffer *lines, struct error *err)
{
    const char *directory = getenv("TMPDIR");
    if (directory == nullptr || directory[0] != '/' || strchr(directory, ',') != nullptr)
        directory = "/tmp";
    char item[PATH_MAX];
    if (snprintf(item, sizeof item, "@%s/sidelane-capture-%u-%016" PRIx64, directory,
                 (unsigned)geteuid(), hash_bytes(HASH_SEED, lines->data, lines->len)) >= PATH_MAX)
        return error_set(err, ENAMETOOLONG, "cannot use TMPDIR");
    return file_replace(item + 1, lines, err) &&
           append_to_variable("SIDELANE_CAPTURE", ',', item, err);
}

/* Modifies `lines`. Keeps the ranges that the environment already has. */
static bool export_ranges(struct buffer *lines, struct error *err)
{
    const char *existing = getenv("SIDELANE_CAPTURE");
    if (lines->failed)
        return error_set(err, ENOMEM, "cannot set SIDELANE_CAPTURE");
    if (lines->len == 0)
        return true;
    if (lines->len + (existing != nullptr ? strlen(existing) : 0) > INLINE_RANGES_MAX_BYTES)
        return export_ranges_in_file(lines, err);
    for (size_t i = 0; i < lines->len; i++)
        if (lines->data[i] == '\n')
            lines->data[i] = i + 1 < lines->len ? ',' : '\0';
    return append_to_variable("SIDELANE_CAPTURE", ',', (const char *)lines->data, err);
}

static bool prepare_environment(const struct program_info *program, struct buffer *ranges,
                                struct error *err)
{
    export_proxy_uid();
    return (program->has_other_libc || add_to_ld_preload(err)) && export_ranges(ranges, err) &&
           (!program->needs_asan_runtime || disable_asan_link_order_check(err));
}

/* Returns only on failure, with the exit status. */
static int run_program(char **arguments, struct buffer *ranges, struct error *err)
{
    char path[PATH_MAX];
    struct program_info program = {};
    bool is_found = program_find(arguments[0], path);
    if (is_found)
        program_inspect(path, &program);
    if (program.incompatibility != nullptr && ranges->len > 0) {
        error_set(err, 0, "%s %s, so the library cannot capture its connections", program.path,
                  program.incompatibility);
        error_add_hint(err, "use `sidelane capture install`, and run it without `sidelane exec`");
        return EXIT_CANNOT_RUN;
    }
    if (program.incompatibility != nullptr)
        fprintf(stderr,
                "sidelane exec: warning: %s %s, so the library gives it no rings and captures "
                "none of its connections\n",
                program.path, program.incompatibility);
    if (!prepare_environment(&program, ranges, err))
        return EXIT_FAILED;
    execvp(is_found ? path : arguments[0], arguments);
    error_set(err, errno, "cannot run %s", arguments[0]);
    return err->code == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

int command_exec(const struct command_line *line)
{
    const char *config_path = command_line_get_option(line, "config");
    struct buffer ranges = {};
    struct error err;
    int status = config_path == nullptr || config_read_capture_list(config_path, &ranges, &err)
                     ? run_program(line->operands, &ranges, &err)
                     : EXIT_USAGE;
    buffer_free(&ranges);
    fprintf(stderr, "sidelane exec: %s\n", err.text);
    return status;
}
