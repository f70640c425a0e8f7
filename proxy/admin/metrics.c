#include "admin/metrics.h"

#include "admin/counters.h"
#include "base/string_util.h"

#include <stdio.h>
#include <stdlib.h>

/* The process, or one route, service, backend or link. */
struct metric_source {
    const void *values;
    struct buffer labels;
};

/* All sources of one kind. */
struct metric_section {
    const char *prefix;
    struct buffer sources; /* of struct metric_source */
    struct buffer *out;
};

static void add_label(struct buffer *labels, const char *name, const char *value)
{
    struct buffer printable = {};
    string_append_printable(&printable, value);
    buffer_printf(labels, "%s%s=\"", labels->len > 0 ? "," : "", name);
    for (const char *c = buffer_get_string(&printable); *c != '\0'; c++) {
        if (*c == '"' || *c == '\\')
            buffer_append(labels, "\\", 1);
        buffer_append(labels, c, 1);
    }
    buffer_append(labels, "\"", 1);
    labels->failed |= printable.failed;
    buffer_free(&printable);
}

/* A tag is a constant from counters.c, so it needs no escaping. */
static void add_tag(struct buffer *labels, struct counter_tag tag)
{
    if (tag.name != nullptr)
        buffer_printf(labels, "%s%s=\"%s\"", labels->len > 0 ? "," : "", tag.name, tag.value);
}

/* One line of a metric. */
struct metric_sample {
    const char *suffix;
    struct counter_tag tag;
    double value;
};

static void print_sample(const struct metric_section *section, const struct counter *counter,
                         struct metric_source *source, struct metric_sample sample)
{
    struct buffer *labels = &source->labels;
    size_t original_len = labels->len;
    add_tag(labels, counter->tag);
    add_tag(labels, sample.tag);
    bool has_labels = labels->len > 0;
    buffer_printf(section->out, "%s%s%s%s%s%s %.15g\n", section->prefix, counter->metric,
                  sample.suffix != nullptr ? sample.suffix : "", has_labels ? "{" : "",
                  buffer_get_string(labels), has_labels ? "}" : "", sample.value);
    labels->len = original_len;
}

static double convert_to_base_unit(const struct counter *counter, uint64_t value)
{
    return counter->unit == COUNTER_MICROSECONDS ? (double)value / 1e6 : (double)value;
}

static void print_histogram(const struct metric_section *section, const struct counter *counter,
                            struct metric_source *source)
{
    const struct counter_buckets *buckets = counter->buckets;
    uint64_t count = 0;
    for (size_t i = 0; i < buckets->count; i++) {
        char bound[16] = "+Inf";
        if (i + 1 < buckets->count)
            snprintf(bound, sizeof bound, "%g", convert_to_base_unit(counter, buckets->bounds[i]));
        count += counter_read(counter, source->values, i);
        print_sample(section, counter, source,
                     (struct metric_sample){
                         .suffix = "_bucket", .tag = {"le", bound}, .value = (double)count});
    }
    double sum = convert_to_base_unit(counter, buckets->read_sum(source->values));
    print_sample(section, counter, source, (struct metric_sample){.suffix = "_sum", .value = sum});
    print_sample(section, counter, source,
                 (struct metric_sample){.suffix = "_count", .value = (double)count});
}

static void print_counter(const struct metric_section *section, const struct counter *counter,
                          struct metric_source *source)
{
    const struct counter_label *label = counter->label;
    for (size_t i = 0; i < (label != nullptr ? label->count : 1); i++) {
        uint64_t value = counter_read(counter, source->values, i);
        struct metric_sample sample = {.value = convert_to_base_unit(counter, value)};
        if (label != nullptr)
            sample.tag = (struct counter_tag){label->name, label->get_value_name(i)};
        if (label == nullptr || value > 0 || label->zeros != COUNTER_ZEROS_NOWHERE)
            print_sample(section, counter, source, sample);
    }
}

/* Takes ownership of the labels of `source`. */
static void add_source(struct metric_section *section, struct metric_source source)
{
    buffer_append(&section->sources, &source, sizeof source);
    if (section->sources.failed)
        buffer_free(&source.labels);
}

/* Prints the counters of `owner` for the sources added since the last call, and frees those. */
static void flush_section(struct metric_section *section, enum counter_owner owner,
                          const char *prefix)
{
    static const char *const types[] = {
        [COUNTER_TOTAL] = "counter", [COUNTER_GAUGE] = "gauge", [COUNTER_HISTOGRAM] = "histogram"};
    struct metric_source *sources = (void *)section->sources.data;
    size_t count = section->sources.len / sizeof *sources;
    section->prefix = prefix;
    counter_for_each (counter, owner) {
        if (counter->metric == nullptr)
            continue;
        if (counter->help != nullptr)
            buffer_printf(section->out, "# HELP %s%s %s\n# TYPE %s%s %s\n", prefix, counter->metric,
                          counter->help, prefix, counter->metric, types[counter->type]);
        for (size_t i = 0; i < count; i++) {
            if (counter->type == COUNTER_HISTOGRAM)
                print_histogram(section, counter, &sources[i]);
            else
                print_counter(section, counter, &sources[i]);
        }
    }
    for (size_t i = 0; i < count; i++) {
        section->out->failed |= sources[i].labels.failed;
        buffer_free(&sources[i].labels);
    }
    section->out->failed |= section->sources.failed;
    buffer_free(&section->sources);
}

static void add_account(struct metric_section *section, const struct snapshot_account *account)
{
    struct metric_source source = {.values = &account->stats};
    add_label(&source.labels, account->route.service != nullptr ? "route" : "service",
              account->name);
    add_source(section, source);
}

static void add_outliers(struct metric_section *section, const struct snapshot_account *account)
{
    bool is_route = account->route.service != nullptr;
    for (size_t i = 0; i < account->outliers.count; i++) {
        const struct outlier *outlier = &account->outliers.entries[i];
        struct metric_source source = {.values = outlier};
        add_label(&source.labels, is_route ? "route" : "service", account->name);
        if (is_route)
            add_label(&source.labels, "peer", outlier->name);
        add_label(&source.labels, is_route ? "address" : "backend",
                  address_format(&outlier->address).text);
        add_source(section, source);
    }
}

static void add_health(struct metric_section *section, const struct snapshot_account *service)
{
    for (size_t i = 0; i < snapshot_get_health_count(service); i++) {
        const struct snapshot_health *health = snapshot_get_health(service, i);
        struct metric_source source = {.values = health};
        add_label(&source.labels, "service", service->name);
        add_label(&source.labels, "backend", address_format(&health->address).text);
        add_source(section, source);
    }
}

struct link_number {
    struct hash_node link_node, number_node;
    uint64_t labels_hash; /* a collision only makes a number higher than necessary */
    uint64_t worker, serial;
    size_t number;
    bool is_assigned;
};

/* The label omits the source port of an accepted link, which changes with every connection. */
static size_t get_address_label_len(const struct link_report *link)
{
    const char *port = strrchr(link->address, ':');
    return link->is_initiator || port == nullptr ? strlen(link->address)
                                                 : (size_t)(port - link->address);
}

static uint64_t hash_link(const struct link_number *entry)
{
    return hash_number(hash_number(entry->labels_hash, entry->worker), entry->serial);
}

/* Restores the number from `previous`, if that has the link. */
static void init_link_number(struct link_number *entry, const struct link_report *link,
                             const struct link_numbers *previous)
{
    uint64_t hash = hash_string(hash_number(HASH_SEED, link->is_initiator), link->peer);
    *entry = (struct link_number){.labels_hash =
                                      hash_bytes(hash, link->address, get_address_label_len(link)),
                                  .worker = link->worker,
                                  .serial = link->serial};
    hash_for_each (node, &previous->by_link, hash_link(entry)) {
        const struct link_number *other = container_of(node, struct link_number, link_node);
        if (other->worker == entry->worker && other->serial == entry->serial) {
            entry->number = other->number;
            entry->is_assigned = true;
        }
    }
}

bool link_numbers_assign(struct link_numbers *numbers, const struct link_report *links,
                         size_t count)
{
    struct link_numbers next = {.entries = calloc(count + 1, sizeof *next.entries)};
    if (next.entries == nullptr)
        return false;
    struct hash_table used = {}; /* by labels_hash and number */
    for (size_t i = 0; i < count; i++) {
        struct link_number *entry = &next.entries[i];
        init_link_number(entry, &links[i], numbers);
        hash_table_insert(&next.by_link, &entry->link_node, hash_link(entry));
        if (entry->is_assigned)
            hash_table_insert(&used, &entry->number_node,
                              hash_number(entry->labels_hash, entry->number));
    }
    for (size_t i = 0; i < count; i++) {
        struct link_number *entry = &next.entries[i];
        if (entry->is_assigned)
            continue;
        while (hash_table_find_first(&used, hash_number(entry->labels_hash, entry->number)) !=
               nullptr)
            entry->number++;
        hash_table_insert(&used, &entry->number_node,
                          hash_number(entry->labels_hash, entry->number));
    }
    hash_table_clear(&used);
    link_numbers_deinit(numbers);
    *numbers = next;
    return true;
}

size_t link_numbers_get(const struct link_numbers *numbers, size_t index)
{
    return numbers->entries[index].number;
}

void link_numbers_deinit(struct link_numbers *numbers)
{
    hash_table_clear(&numbers->by_link);
    free(numbers->entries);
}

static void add_link(struct metric_section *section, const struct link_report *link, size_t number)
{
    struct metric_source source = {.values = link};
    char address[PEER_ADDRESS_SIZE];
    string_copy(address, get_address_label_len(link) + 1, link->address);
    add_label(&source.labels, "peer", link->peer);
    add_label(&source.labels, "address", address);
    add_label(&source.labels, "direction", link->is_initiator ? "out" : "in");
    buffer_printf(&source.labels, ",link=\"%zu\"", number);
    add_source(section, source);
}

void metrics_print(const struct snapshot *snapshot, struct link_numbers *numbers,
                   struct buffer *out)
{
    struct metric_section section = {.out = out};
    add_source(&section, (struct metric_source){.values = snapshot});
    flush_section(&section, COUNTER_OF_PROCESS, "sidelane_");
    for (size_t i = 0; i < snapshot->route_count; i++)
        add_account(&section, &snapshot->routes[i]);
    flush_section(&section, COUNTER_OF_ROUTE, "sidelane_route_");
    for (size_t i = 0; i < snapshot->service_count; i++)
        add_account(&section, &snapshot->services[i]);
    flush_section(&section, COUNTER_OF_SERVICE, "sidelane_service_");
    for (size_t i = 0; i < snapshot->route_count; i++)
        add_outliers(&section, &snapshot->routes[i]);
    flush_section(&section, COUNTER_OF_OUTLIER, "sidelane_route_peer_");
    for (size_t i = 0; i < snapshot->service_count; i++)
        add_outliers(&section, &snapshot->services[i]);
    flush_section(&section, COUNTER_OF_OUTLIER, "sidelane_service_backend_");
    for (size_t i = 0; i < snapshot->service_count; i++)
        add_health(&section, &snapshot->services[i]);
    flush_section(&section, COUNTER_OF_HEALTH, "sidelane_service_backend_");

    size_t link_count = snapshot->link_count;
    bool numbered = link_numbers_assign(numbers, snapshot->links, link_count);
    for (size_t i = 0; numbered && i < link_count; i++)
        add_link(&section, &snapshot->links[i], link_numbers_get(numbers, i));
    flush_section(&section, COUNTER_OF_LINK, "sidelane_link_");
    out->failed |= !numbered;
}
