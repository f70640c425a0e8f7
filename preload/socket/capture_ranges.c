#include "socket/capture_ranges.h"

#include "base/deadline.h"
#include "base/lock.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/real.h"

#include <arpa/inet.h>
#include <errno.h>
#include <sys/param.h>

constexpr int REFRESH_INTERVAL_MS = 1000;
constexpr int ITEM_SIZE = 64; /* fits "?[IPv6 address]/128:65535" */

/* No proxy can release a range that is only listed. One that lacks it may not have reloaded yet, or
 * may be another proxy that captures the same port. */
constexpr uint8_t NO_INSTANCES = 0;

/* `base` and `prefix_bits` are immutable once `mode` has been set. */
struct capture_range {
    struct ring_address base;
    uint8_t prefix_bits;
    _Atomic uint8_t instance_mask;
    _Atomic uint16_t rendezvous_port;
    _Atomic enum ring_capture_mode mode; /* RING_CAPTURE_UNKNOWN if the entry is unused */
};

struct range_table {
    struct fd_table entries; /* indexed by position */
    atomic_int count;
};

/* A refresh fills the table that is not published, so that readers need no lock. */
static struct range_table listed_tables[2];
static atomic_uint published_index;
static _Atomic uint64_t next_refresh_ms = UINT64_MAX;
static const char *_Atomic list_text; /* a copy: programs overwrite their environment */

static struct range_table learnt_table;

static struct capture_range *get_range(struct range_table *table, int index)
{
    struct capture_range *range = fd_table_find(&table->entries, index, sizeof *range);
    return range != nullptr && range->mode != RING_CAPTURE_UNKNOWN ? range : nullptr;
}

static bool has_prefix(const struct ring_address *address, const struct ring_address *base,
                       unsigned prefix_bits)
{
    return address->port == base->port && address->ip_len == base->ip_len &&
           ring_count_common_bits(address->ip, base->ip, base->ip_len) >= prefix_bits;
}

static struct capture_range *find_narrowest(struct range_table *table,
                                            const struct ring_address *destination)
{
    struct capture_range *best = nullptr;
    for (int i = 0, count = table->count; i < count; i++) {
        struct capture_range *range = get_range(table, i);
        if (range != nullptr && has_prefix(destination, &range->base, range->prefix_bits) &&
            (best == nullptr || range->prefix_bits > best->prefix_bits ||
             (range->prefix_bits == best->prefix_bits && range->mode == RING_CAPTURE_REQUIRED)))
            best = range;
    }
    return best;
}

/* A released range overrides every listed one that it contains. */
static const struct capture_range *find_range(const struct ring_address *destination)
{
    const struct capture_range *listed =
        find_narrowest(&listed_tables[published_index], destination);
    const struct capture_range *learnt = find_narrowest(&learnt_table, destination);
    if (listed == nullptr || learnt == nullptr)
        return listed != nullptr ? listed : learnt;
    return learnt->mode == RING_CAPTURE_NONE || learnt->prefix_bits >= listed->prefix_bits ? learnt
                                                                                           : listed;
}

static void append_range(struct range_table *table, const struct ring_address *base,
                         unsigned prefix_bits, enum ring_capture_mode mode, unsigned instance_mask)
{
    struct capture_range *range =
        fd_table_get_or_create(&table->entries, table->count++, sizeof *range);
    if (range == nullptr)
        return;
    range->base = *base;
    range->prefix_bits = (uint8_t)prefix_bits;
    range->instance_mask = (uint8_t)instance_mask;
    range->mode = mode;
}

/* Parsing of SIDELANE_CAPTURE */

/* Removes `separator` and the decimal number after it from the end of `text`. Returns the number,
 * or -1 if `text` does not end that way. */
static int pop_number(char *text, char separator)
{
    char *start = strrchr(text, separator);
    if (start == nullptr || start[1] == '\0')
        return -1;
    int number = 0;
    for (const char *digit = start + 1; *digit != '\0'; digit++) {
        if (*digit < '0' || *digit > '9' || number > UINT16_MAX)
            return -1;
        number = number * 10 + (*digit - '0');
    }
    *start = '\0';
    return number;
}

/* Modifies `text`. Returns false if it is malformed. */
static bool parse_range(struct range_table *table, char *text)
{
    enum ring_capture_mode mode = text[0] == '?' ? RING_CAPTURE_OPTIONAL : RING_CAPTURE_REQUIRED;
    text += text[0] == '?';
    int port = pop_number(text, ':');
    int prefix_bits = pop_number(text, '/');
    size_t len = strlen(text);
    if (len > 2 && text[0] == '[' && text[len - 1] == ']') {
        text[len - 1] = '\0';
        text++;
    }
    bool is_v6 = strchr(text, ':') != nullptr;
    struct ring_address base = {.ip_len = is_v6 ? 16 : 4, .port = (uint16_t)port};
    if (port <= 0 || port > UINT16_MAX || prefix_bits > 8 * base.ip_len ||
        inet_pton(is_v6 ? AF_INET6 : AF_INET, text, base.ip) != 1)
        return false;
    append_range(table, &base, prefix_bits >= 0 ? (unsigned)prefix_bits : 8U * base.ip_len, mode,
                 NO_INSTANCES);
    return true;
}

struct list_parser {
    struct range_table *table;
    char item[ITEM_SIZE];
    size_t len;
};

static void finish_item(struct list_parser *parser)
{
    parser->item[MIN(parser->len, ITEM_SIZE - 1)] = '\0';
    if (parser->len >= ITEM_SIZE || (parser->len > 0 && !parse_range(parser->table, parser->item)))
        process_log_debug("SIDELANE_CAPTURE has the malformed item '%s'", parser->item);
    parser->len = 0;
}

static void parse_text(struct list_parser *parser, const char *text, size_t len)
{
    for (size_t i = 0; i < len; i++) {
        if (text[i] == '\n')
            finish_item(parser);
        else if (text[i] > ' ' && parser->len < ITEM_SIZE)
            parser->item[parser->len++] = text[i];
    }
}

static bool parse_file(struct list_parser *parser, const char *path)
{
    int fd = REAL(open)(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) {
        process_log_debug("cannot open %s of SIDELANE_CAPTURE: errno %d", path, errno);
        return false;
    }
    char buffer[1024];
    ssize_t len = 0;
    while ((len = REAL(read)(fd, buffer, sizeof buffer)) > 0)
        parse_text(parser, buffer, (size_t)len);
    REAL(close)(fd);
    return len == 0;
}

/* Fills `table` from `list_text`. Returns false if a file could not be read. */
static bool parse_list(struct range_table *table)
{
    struct list_parser parser = {.table = table};
    bool is_complete = true;
    table->count = 0;
    for (const char *item = list_text; *item != '\0'; item += strlen(item) + 1) {
        if (item[0] == '@')
            is_complete &= parse_file(&parser, item + 1);
        else
            parse_text(&parser, item, strlen(item));
        finish_item(&parser);
    }
    return is_complete;
}

/* Returns the non-empty items of `list`, each followed by a NUL, and then an empty one. */
static const char *split_list(const char *list)
{
    char *items = scratch_acquire(strlen(list) + 2);
    if (items == nullptr)
        return "";
    char *end = items;
    for (list += strspn(list, ", "); *list != '\0'; list += strspn(list, ", ")) {
        if (*list == '@')
            next_refresh_ms = clock_read_coarse_ms() + REFRESH_INTERVAL_MS;
        size_t len = strcspn(list, ",");
        memcpy(end, list, len);
        end[len] = '\0';
        end += len + 1;
        list += len;
    }
    *end = '\0';
    return items;
}

void capture_ranges_init(void)
{
    if (list_text != nullptr)
        return;
    SCOPED_CALL_GUARD;
    const char *list = secure_getenv("SIDELANE_CAPTURE");
    list_text = list != nullptr ? split_list(list) : "";
    parse_list(&listed_tables[published_index]);
}

static bool are_tables_equal(struct range_table *a, struct range_table *b)
{
    for (int i = 0; i < a->count && a->count == b->count; i++) {
        const struct capture_range *first = get_range(a, i);
        const struct capture_range *second = get_range(b, i);
        if (first == nullptr || second == nullptr || first->mode != second->mode ||
            first->prefix_bits != second->prefix_bits ||
            !has_prefix(&first->base, &second->base, first->prefix_bits))
            return false;
    }
    return a->count == b->count;
}

void capture_ranges_refresh(void)
{
    uint64_t due_ms = next_refresh_ms;
    if (due_ms == UINT64_MAX)
        return;
    uint64_t now_ms = clock_read_coarse_ms();
    if (now_ms < due_ms ||
        !atomic_compare_exchange_strong(&next_refresh_ms, &due_ms, now_ms + REFRESH_INTERVAL_MS))
        return;
    SCOPED_CALL_GUARD;
    unsigned index = published_index ^ 1;
    if (!parse_list(&listed_tables[index]) ||
        are_tables_equal(&listed_tables[0], &listed_tables[1]))
        return;
    published_index = index;
    /* The new list may contain a range that a proxy had released. */
    for (int i = 0; i < learnt_table.count; i++) {
        struct capture_range *range = get_range(&learnt_table, i);
        if (range != nullptr && range->mode != RING_CAPTURE_REQUIRED)
            range->mode = RING_CAPTURE_UNKNOWN;
    }
}

bool capture_ranges_has_required(void)
{
    struct range_table *table = &listed_tables[published_index];
    for (int i = 0; i < table->count; i++) {
        const struct capture_range *range = get_range(table, i);
        if (range != nullptr && range->mode == RING_CAPTURE_REQUIRED)
            return true;
    }
    return false;
}

enum ring_capture_mode capture_ranges_get_mode(const struct ring_address *destination)
{
    const struct capture_range *range = find_range(destination);
    return range != nullptr ? range->mode : RING_CAPTURE_UNKNOWN;
}

uint16_t capture_ranges_get_rendezvous_port(const struct ring_address *destination)
{
    const struct capture_range *range = find_narrowest(&learnt_table, destination);
    return range != nullptr && range->mode != RING_CAPTURE_NONE ? range->rendezvous_port : 0;
}

/* Adds the range, and removes the learnt ones within it that it contradicts. */
static void store_learnt_range(const struct ring_address *destination, unsigned prefix_bits,
                               enum ring_capture_mode mode, unsigned instance_mask)
{
    int older_count = learnt_table.count;
    append_range(&learnt_table, destination, prefix_bits, mode, instance_mask);
    for (int i = 0; i < older_count; i++) {
        struct capture_range *range = get_range(&learnt_table, i);
        if (range == nullptr || range->prefix_bits < prefix_bits ||
            !has_prefix(&range->base, destination, prefix_bits))
            continue;
        if (range->mode == RING_CAPTURE_NONE ||
            has_prefix(destination, &range->base, range->prefix_bits) ||
            (mode == RING_CAPTURE_NONE && (range->instance_mask & instance_mask) != 0))
            range->mode = RING_CAPTURE_UNKNOWN;
    }
}

void capture_ranges_learn(const struct ring_address *destination, const struct ring_reply *reply,
                          unsigned instance_mask)
{
    enum ring_capture_mode mode = reply->capture_mode;
    if (mode == RING_CAPTURE_UNKNOWN || mode > RING_CAPTURE_NONE ||
        reply->prefix_bits > 8U * destination->ip_len)
        return;
    if (mode != RING_CAPTURE_NONE) {
        struct capture_range *learnt = find_narrowest(&learnt_table, destination);
        if (learnt != nullptr && learnt->mode == mode && learnt->prefix_bits == reply->prefix_bits)
            learnt->instance_mask = (uint8_t)instance_mask;
        else if (learnt == nullptr || learnt->mode != mode || mode == RING_CAPTURE_REQUIRED)
            store_learnt_range(destination, reply->prefix_bits, mode, instance_mask);
    }
    /* A required range that still matches has been removed from the configuration. */
    const struct capture_range *stale = find_range(destination);
    if (mode != RING_CAPTURE_REQUIRED && stale != nullptr && stale->mode == RING_CAPTURE_REQUIRED &&
        (stale->instance_mask & instance_mask) != 0)
        store_learnt_range(destination, MAX(reply->prefix_bits, stale->prefix_bits), mode,
                           instance_mask);
    struct capture_range *current = find_narrowest(&learnt_table, destination);
    if (current != nullptr)
        current->rendezvous_port = reply->rendezvous_port;
}
