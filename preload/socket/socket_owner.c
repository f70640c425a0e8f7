#include "socket/socket_owner.h"

#include "base/lock.h"
#include "base/process.h"

#include <sys/mman.h>

constexpr int OWNER_TABLE_COUNT = 1024;

/* A word holds the owner's pid and these flags. It is 0 until a process uses the socket. */
constexpr unsigned OWNER_HAS_RINGS = 1U << 31;
constexpr unsigned OWNER_SHARED = 1U << 30;

struct socket_owner_entry {
    _Atomic uint32_t word, attach_count;
};

struct socket_owner_table {
    struct socket_owner_entry *entries;
    size_t size;
    atomic_uint ref_count;
};

static struct socket_owner_table owner_tables[OWNER_TABLE_COUNT];

struct socket_owner_table *socket_owner_table_new(int fd_limit)
{
    for (struct socket_owner_table *table = owner_tables; table < owner_tables + OWNER_TABLE_COUNT;
         table++) {
        unsigned expected = 0;
        if (!atomic_compare_exchange_strong(&table->ref_count, &expected, 1))
            continue;
        table->size = (size_t)fd_limit * sizeof *table->entries;
        table->entries =
            mmap(nullptr, table->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (table->entries != MAP_FAILED)
            return table;
        table->ref_count = 0;
        break;
    }
    return nullptr;
}

void socket_owner_table_unref(struct socket_owner_table *table)
{
    struct socket_owner_table last = {.entries = table->entries, .size = table->size};
    if (--table->ref_count > 0)
        return;
    mappings_wait_until_unpinned();
    munmap(last.entries, last.size);
}

void socket_owner_init(struct socket_owner *owner, struct socket_owner_table *table, int fd,
                       bool has_rings)
{
    table->ref_count++;
    table->entries[fd].word = has_rings ? (uint32_t)process.pid | OWNER_HAS_RINGS : 0;
    owner->table = table;
    owner->shared_attach_count = &table->entries[fd].attach_count;
    owner->attach_count = 0;
    owner->word = &table->entries[fd].word;
}

bool socket_owner_acquire(struct socket_owner *owner)
{
    _Atomic uint32_t *word = owner->word;
    if (word == nullptr)
        return true;
    uint32_t current = *word;
    if (current == 0)
        return atomic_compare_exchange_strong(word, &current, (uint32_t)process.pid);
    return (current & ~OWNER_HAS_RINGS) == (uint32_t)process.pid;
}

bool socket_owner_set_has_rings(struct socket_owner *owner, bool has_rings)
{
    uint32_t pid = (uint32_t)process.pid;
    uint32_t previous = has_rings ? pid : pid | OWNER_HAS_RINGS;
    if (has_rings && owner->word != nullptr)
        owner->attach_count = ++*owner->shared_attach_count;
    return owner->word == nullptr ||
           atomic_compare_exchange_strong(owner->word, &previous, previous ^ OWNER_HAS_RINGS);
}

bool socket_owner_mark_shared(struct socket_owner *owner)
{
    _Atomic uint32_t *word = owner->word;
    uint32_t previous = word != nullptr ? atomic_fetch_or(word, OWNER_SHARED) : 0;
    return (previous & OWNER_HAS_RINGS) != 0 &&
           (previous & ~(OWNER_HAS_RINGS | OWNER_SHARED)) != (uint32_t)process.pid;
}

void socket_owner_deinit(struct socket_owner *owner)
{
    if (owner->word == nullptr)
        return;
    /* Lets another process that has the socket become its owner. */
    uint32_t local_pid = (uint32_t)process.pid;
    atomic_compare_exchange_strong(owner->word, &local_pid, 0);
    owner->word = nullptr;
    socket_owner_table_unref(owner->table);
}
