#include "cli/program.h"

#include "base/cleanup.h"
#include "base/file.h"
#include "base/string_util.h"
#include "cli/elf_file.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

constexpr size_t SHEBANG_MAX_BYTES = 256; /* the kernel's BINPRM_BUF_SIZE */
constexpr int INTERPRETER_DEPTH_MAX = 8;
constexpr char DEFAULT_PATH[] = "/bin:/usr/bin";

struct mapped_file {
    void *data;
    size_t len;
};

static bool is_executable_file(const char *path)
{
    return file_is_regular(path) && faccessat(AT_FDCWD, path, X_OK, AT_EACCESS) == 0;
}

static bool search_directories(const char *directories, const char *command, char path[PATH_MAX])
{
    if (strchr(command, '/') != nullptr)
        return snprintf(path, PATH_MAX, "%s", command) < PATH_MAX && is_executable_file(path);
    for (const char *entry = directories != nullptr ? directories : DEFAULT_PATH;;) {
        const char *end = strchrnul(entry, ':');
        int len = (int)(end - entry);
        if (snprintf(path, PATH_MAX, "%.*s%s/%s", len, entry, len == 0 ? "." : "", command) <
                PATH_MAX &&
            is_executable_file(path))
            return true;
        if (*end == '\0')
            return false;
        entry = end + 1;
    }
}

bool program_find(const char *command, char path[PATH_MAX])
{
    return search_directories(getenv("PATH"), command, path);
}

/* An empty file has no mapping. */
static bool map_file(const char *path, struct mapped_file *out)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat info;
    if (fd < 0 || fstat(fd, &info) != 0)
        return false;
    size_t len = (size_t)info.st_size;
    void *data = len > 0 ? mmap(nullptr, len, PROT_READ, MAP_PRIVATE, fd, 0) : nullptr;
    if (data == MAP_FAILED)
        return false;
    *out = (struct mapped_file){data, len};
    return true;
}

static void unmap_file(const struct mapped_file *file)
{
    if (file->len > 0)
        munmap(file->data, file->len);
}

/* The loader ignores LD_PRELOAD when execve() changes privileges (AT_SECURE). */
static const char *describe_privilege_change(const char *path)
{
    struct stat info;
    struct statvfs mount;
    if (stat(path, &info) != 0 || (statvfs(path, &mount) == 0 && (mount.f_flag & ST_NOSUID) != 0))
        return nullptr;
    bool honors_mode = prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) != 1;
    if (honors_mode && (info.st_mode & S_ISUID) != 0 && info.st_uid != getuid())
        return "is setuid";
    if (honors_mode && (info.st_mode & S_ISGID) != 0 && (info.st_mode & S_IXGRP) != 0 &&
        info.st_gid != getgid())
        return "is setgid";
    if (getuid() != 0 && getxattr(path, "security.capability", nullptr, 0) > 0)
        return "has file capabilities";
    return nullptr;
}

static bool is_same_file(const char *a, const char *b)
{
    struct stat a_info;
    struct stat b_info;
    return stat(a, &a_info) == 0 && stat(b, &b_info) == 0 && a_info.st_dev == b_info.st_dev &&
           a_info.st_ino == b_info.st_ino;
}

static const char *get_file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash != nullptr ? slash + 1 : path;
}

/* The library has the architecture and the C library of `own`, this program. The name of a loader
 * identifies its C library. */
static const char *describe_incompatibility(const struct elf_file *elf, const struct elf_file *own,
                                            struct program_info *out)
{
    if (!elf_file_has_same_architecture(elf, own))
        return "is built for another architecture";
    out->has_other_libc =
        elf->interpreter != nullptr &&
        strcmp(get_file_name(elf->interpreter), get_file_name(own->interpreter)) != 0;
    if (elf->has_go_runtime)
        return "is a Go program";
    if (out->has_other_libc)
        return "is built for another C library";
    if (elf->interpreter == nullptr && !is_same_file(out->path, own->interpreter))
        return "is statically linked";
    return describe_privilege_change(out->path);
}

static void inspect_elf(const struct elf_file *elf, struct program_info *out)
{
    struct mapped_file own_file = {};
    struct elf_file own;
    out->needs_asan_runtime = elf->needs_asan_runtime;
    if (map_file("/proc/self/exe", &own_file) &&
        elf_file_parse(own_file.data, own_file.len, &own) && own.interpreter != nullptr)
        out->incompatibility = describe_incompatibility(elf, &own, out);
    else
        out->incompatibility = "cannot be compared with /proc/self/exe";
    unmap_file(&own_file);
}

/* `arguments` are those of env(1), which this modifies. Returns false if they name no program. */
static bool find_env_command(char *arguments, char path[PATH_MAX])
{
    const char *directories = getenv("PATH");
    char *state = nullptr;
    for (char *word = strtok_r(arguments, " \t", &state); word != nullptr;
         word = strtok_r(nullptr, " \t", &state)) {
        if (strncmp(word, "-S", 2) == 0)
            word += 2;
        if (strcmp(word, "-u") == 0 || strcmp(word, "-C") == 0)
            (void)strtok_r(nullptr, " \t", &state);
        else if (strncmp(word, "PATH=", strlen("PATH=")) == 0)
            directories = word + strlen("PATH=");
        else if (word[0] != '\0' && word[0] != '-' && strchr(word, '=') == nullptr)
            return search_directories(directories, word, path);
    }
    return false;
}

/* Returns false unless `script` starts with a #! line that names an executable file. */
static bool find_interpreter(const struct mapped_file *script, char path[PATH_MAX])
{
    if (script->len < 2 || memcmp(script->data, "#!", 2) != 0)
        return false;
    char line[SHEBANG_MAX_BYTES + 1] = {};
    memcpy(line, script->data, min(script->len, SHEBANG_MAX_BYTES));
    line[strcspn(line, "\n")] = '\0';
    char *arguments = line + 2 + strspn(line + 2, " \t");
    const char *interpreter = strsep(&arguments, " \t");
    if (arguments != nullptr && strcmp(get_file_name(interpreter), "env") == 0 &&
        find_env_command(arguments, path))
        return true;
    return search_directories(".", interpreter, path);
}

/* Returns true if out->path was a script, and is now its interpreter. */
static bool inspect_file(struct program_info *out)
{
    struct mapped_file file;
    struct elf_file elf;
    if (!map_file(out->path, &file)) {
        const char *change = describe_privilege_change(out->path);
        out->incompatibility = change != nullptr ? change : "is unreadable, and may be static";
        return false;
    }
    if (elf_file_parse(file.data, file.len, &elf))
        inspect_elf(&elf, out);
    bool is_script = find_interpreter(&file, out->path);
    unmap_file(&file);
    return is_script;
}

void program_inspect(const char *path, struct program_info *out)
{
    *out = (struct program_info){};
    string_copy(out->path, sizeof out->path, path);
    for (int depth = 0; depth < INTERPRETER_DEPTH_MAX && inspect_file(out); depth++)
        continue;
}
