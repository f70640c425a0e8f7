#include "balance/saved_targets.h"

#include "base/string_util.h"

void saved_targets_init(struct saved_targets *saved)
{
    *saved = (struct saved_targets){};
    address_map_init(&saved->ejections);
}

void saved_targets_deinit(struct saved_targets *saved)
{
    address_map_clear(&saved->ejections);
}

void saved_targets_add_balancer(struct saved_targets *saved, const struct balancer *balancer,
                                target_address_fn *get_address, uint64_t now_ms)
{
    uint64_t sticky_key = balancer->config.sticky_key != nullptr ? *balancer->config.sticky_key : 0;
    for (size_t i = 0; i < balancer->count; i++) {
        const struct balancer_target *target = &balancer->targets[i];
        const struct address *address = get_address(target->user);
        if (target->key == sticky_key)
            saved->sticky_address = *address;
        if (!ejection_has_history(&target->ejection, now_ms))
            continue;
        struct saved_ejection *merged =
            address_map_find_or_add(&saved->ejections, address, sizeof *merged);
        if (merged != nullptr)
            ejection_merge(&merged->ejection, &target->ejection);
    }
}

void saved_targets_add_names(struct saved_targets *saved, const struct outlier_stats *outliers)
{
    for (size_t i = 0; i < outliers->count; i++) {
        const struct outlier *outlier = &outliers->entries[i];
        struct saved_ejection *found = address_map_find(&saved->ejections, &outlier->address);
        if (found != nullptr)
            string_copy(found->name, sizeof found->name, outlier->name);
    }
}

void saved_targets_restore_sticky(const struct saved_targets *saved, struct balancer *balancer,
                                  target_address_fn *get_address)
{
    for (size_t i = 0; balancer->config.sticky_key != nullptr && i < balancer->count; i++)
        if (address_equal(get_address(balancer->targets[i].user), &saved->sticky_address))
            *balancer->config.sticky_key = balancer->targets[i].key;
}

void saved_targets_restore_ejections(const struct saved_targets *saved, struct balancer *balancer,
                                     target_address_fn *get_address, struct outlier_stats *outliers)
{
    for (size_t i = 0; i < balancer->count; i++) {
        const struct address *address = get_address(balancer->targets[i].user);
        const struct saved_ejection *found = address_map_find(&saved->ejections, address);
        if (found == nullptr)
            continue;
        balancer_set_ejection(balancer, &balancer->targets[i], &found->ejection);
        outlier_stats_restore_ejection(outliers, address, found->name, &found->ejection);
    }
}
