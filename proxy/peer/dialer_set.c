#include "peer/dialer_set.h"

#include "base/string_util.h"
#include "net/address.h"

static struct dialer *dialer_from_node(struct list *node)
{
    return container_of(node, struct dialer, node);
}

void dialer_set_init(struct dialer_set *set, struct link_runner_set *runner_set)
{
    *set = (struct dialer_set){.runner_set = runner_set};
    list_init(&set->all);
    list_init(&set->pending_ticks);
    dial_queue_init(&set->queue, runner_set->setup.loop, dialer_start_dial);
}

struct dialer *dialer_acquire(struct dialer_set *set, const struct address *address,
                              const char *identity)
{
    uint64_t hash = address_hash(hash_string(HASH_SEED, identity), address);
    hash_for_each (node, &set->by_address, hash) {
        struct dialer *dialer = container_of(node, struct dialer, address_node);
        if (!dialer->is_successor_dialer && address_equal(&dialer->address, address) &&
            string_equal(dialer->identity, identity)) {
            dialer->ref_count++;
            return dialer;
        }
    }
    return dialer_new(set, address, identity, hash);
}

void dialer_set_tick(struct dialer_set *set)
{
    struct list pending;
    list_init(&pending);
    list_splice(&pending, &set->pending_ticks);
    for (struct list *node; (node = list_pop(&pending)) != nullptr;)
        dialer_tick(container_of(node, struct dialer, tick_node));
}

void dialer_set_stop(struct dialer_set *set)
{
    set->is_stopped = true;
    list_for_each (node, &set->all) {
        struct dialer *dialer = dialer_from_node(node);
        dialer_cancel_dial(dialer);
        if (dialer->successor_dialer != nullptr)
            dialer_unref(dialer->successor_dialer);
        dialer->successor_dialer = nullptr;
    }
    list_for_each_safe (node, &set->all)
        dialer_free_if_unused(dialer_from_node(node));
    dial_queue_stop(&set->queue);
}

void dialer_set_append_reports(struct dialer_set *set, struct buffer *reports)
{
    list_for_each (node, &set->all) {
        struct dialer *dialer = dialer_from_node(node);
        bool is_hidden = dialer->hide_count > 0 && dialer->hide_count == dialer->ref_count;
        dialer->hide_count = 0;
        if (is_hidden)
            continue;
        struct link_report report;
        dialer_fill_report(dialer, &report);
        buffer_append(reports, &report, sizeof report);
    }
}
