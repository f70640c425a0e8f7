/* egress/backend_health.h: what a health check reports to the workers about one address. */
#pragma once
#include "net/address.h"

/* Wire values of a hot restart. */
enum backend_health : uint8_t {
    BACKEND_UNCHECKED, /* it has no result yet, or its service has no health check */
    BACKEND_HEALTHY,
    BACKEND_UNHEALTHY
};

constexpr size_t BACKEND_HEALTH_COUNT = BACKEND_UNHEALTHY + 1;

struct backend_health_change {
    struct address address;
    enum backend_health health;
};
