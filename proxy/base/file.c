#include "base/file.h"

#include "base/cleanup.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Returns 0 or an errno value. */
static int read_all(int fd, size_t max_bytes, struct buffer *out)
{
    uint8_t block[4096];
    size_t total = 0;
    ssize_t read_len = 0;
    while (total <= max_bytes && (read_len = read(fd, block, sizeof block)) > 0) {
        buffer_append(out, block, (size_t)read_len);
        total += (size_t)read_len;
    }
    int error_code = read_len < 0 ? errno : total > max_bytes ? EFBIG : out->failed ? ENOMEM : 0;
    explicit_bzero(block, sizeof block); /* it may have held a secret */
    return error_code;
}

bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    int error_code = fd < 0 ? errno : read_all(fd, max_bytes, out);
    if (error_code == 0)
        return true;
    error_set(err, error_code, "cannot read %s", path);
    if (error_code == EFBIG)
        error_add_hint(err, "the limit is %zu KiB", max_bytes / 1024);
    return false;
}

bool file_replace(const char *path, const struct buffer *content, struct error *err)
{
    char temporary[PATH_MAX];
    if (content->failed)
        return error_set(err, ENOMEM, "cannot write %s", path);
    if (snprintf(temporary, sizeof temporary, "%s.XXXXXX", path) >= PATH_MAX)
        return error_set(err, ENAMETOOLONG, "cannot write %s", path);
    AUTO_CLOSE int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return error_set(err, errno, "cannot write %s", path);
    errno = ENOSPC; /* for a short write */
    if (write(fd, content->data, content->len) == (ssize_t)content->len && fchmod(fd, 0644) == 0 &&
        rename(temporary, path) == 0)
        return true;
    error_set(err, errno, "cannot write %s", path);
    unlink(temporary);
    return false;
}

bool file_is_regular(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}
