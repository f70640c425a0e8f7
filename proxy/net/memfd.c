#include "net/memfd.h"

#include "base/cleanup.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

static void *map_shared(int fd, size_t size, int protection)
{
    void *memory = mmap(nullptr, size, protection, MAP_SHARED, fd, 0);
    return memory != MAP_FAILED ? memory : nullptr;
}

int memfd_create_sealed(const char *name, size_t size, int extra_seals, void **memory)
{
    AUTO_CLOSE int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, (off_t)size) != 0)
        return -1;
    void *mapping = memory != nullptr ? map_shared(fd, size, PROT_READ | PROT_WRITE) : nullptr;
    if (memory != nullptr && mapping == nullptr)
        return -1;
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | extra_seals) != 0) {
        if (mapping != nullptr)
            munmap(mapping, size);
        return -1;
    }
    if (memory != nullptr)
        *memory = mapping;
    return move_fd(&fd);
}

void *memfd_map_sealed(int fd, int protection, size_t *size, size_t max_file_size)
{
    struct stat info;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &info) != 0)
        return nullptr;
    size_t file_size = (size_t)info.st_size;
    if (file_size < *size || file_size > max_file_size)
        return nullptr;
    if (*size == 0)
        *size = file_size;
    return map_shared(fd, *size, protection);
}
