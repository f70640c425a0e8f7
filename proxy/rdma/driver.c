#include "rdma/driver.h"

#include "base/random.h"
#include "rdma/common/pin_budget.h"
#include "rdma/rc/rc_qp.h"
#include "rdma/rc/rc_transport.h"
#include "rdma/ud/ud_qp.h"
#include "rdma/ud/ud_transport.h"

#include <stdlib.h>

constexpr size_t REORDER_BUDGET_BYTES = MIB(2);

/* Gives each worker a different completion vector, and a different first choice among equal
 * devices. The random start does the same for the sidecars of one node. */
static atomic_uint next_rotation;

struct rdma_driver {
    struct transport_driver rc_driver, ud_driver;
    struct device_manager *device_manager;
    struct ud_worker_state ud_state;
    struct rx_coalescer coalescer;
};

static struct rdma_driver *rdma_driver_from_rc(const struct transport_driver *driver)
{
    return container_of(driver, struct rdma_driver, rc_driver);
}

static struct ud_worker_state *ud_state_from_driver(struct transport_driver *driver)
{
    return &container_of(driver, struct rdma_driver, ud_driver)->ud_state;
}

static struct transport *offer_rc(struct transport_driver *driver,
                                  const struct transport_setup *setup, struct writer *,
                                  struct error *err)
{
    struct rdma_driver *self = rdma_driver_from_rc(driver);
    return rc_transport_new(self->device_manager, &self->coalescer, setup, nullptr, err);
}

static struct transport *answer_rc(struct transport_driver *driver,
                                   const struct transport_setup *setup, struct cursor offer,
                                   struct writer *, struct error *err)
{
    struct rdma_driver *self = rdma_driver_from_rc(driver);
    struct qp_params params;
    if (!qp_params_decode(offer, &params, err))
        return nullptr;
    return rc_transport_new(self->device_manager, &self->coalescer, setup, &params, err);
}

/* A limit too low for even one link is not contention: the attempt proceeds, and reports it. */
static bool is_full(struct transport_driver *driver, const struct transport_setup *setup,
                    bool is_retry, struct error *err)
{
    struct device_manager *manager = rdma_driver_from_rc(driver)->device_manager;
    struct qp_quota *quota = manager->quota;
    size_t bytes = rc_qp_get_pinned_bytes(manager);
    if (manager->settings.queue_pairs == RDMA_QUEUE_PAIRS_DATAGRAM &&
        (setup->features & TRANSPORT_FEATURE_DATAGRAMS) != 0) {
        error_set(err, 0, "queue_pairs in [rdma] allows only datagrams");
        return true;
    }
    if (bytes > quota->pin_budget->limit ||
        qp_quota_can_admit(quota, bytes, setup->load_bytes, is_retry))
        return false;
    pin_budget_set_exhausted_error(quota->pin_budget, bytes, err);
    return true;
}

static struct transport *offer_ud(struct transport_driver *driver,
                                  const struct transport_setup *setup, struct writer *,
                                  struct error *err)
{
    return ud_transport_new(ud_state_from_driver(driver), setup, nullptr, err);
}

static struct transport *answer_ud(struct transport_driver *driver,
                                   const struct transport_setup *setup, struct cursor offer,
                                   struct writer *, struct error *err)
{
    struct qp_params params;
    if (!qp_params_decode(offer, &params, err))
        return nullptr;
    return ud_transport_new(ud_state_from_driver(driver), setup, &params, err);
}

static void destroy_driver(struct transport_driver *driver)
{
    struct rdma_driver *self = rdma_driver_from_rc(driver);
    if (self->ud_state.qp_set != nullptr)
        ud_qp_set_stop(self->ud_state.qp_set);
    if (self->device_manager != nullptr)
        device_manager_free(self->device_manager);
    free(self->ud_state.qp_set);
    free(self);
}

void rdma_driver_prepare_process(void)
{
    uint16_t first = 0;
    random_fill_bytes(&first, sizeof first);
    next_rotation = first;
    /* Without this, every destroy call fails after a device reset, and leaks its object. */
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
    /* These disable a provider's locks, but blocking tasks share a device with the worker. */
    unsetenv("MLX5_SINGLE_THREADED");
    unsetenv("BNXT_SINGLE_THREADED");
}

struct transport_driver *rdma_driver_new(struct loop *loop, const struct rdma_settings *settings,
                                         struct qp_quota *quota)
{
    struct rdma_driver *self = calloc(1, sizeof *self);
    if (self == nullptr)
        return nullptr;
    self->rc_driver = (struct transport_driver){.has_async_params = true,
                                                .offer = offer_rc,
                                                .answer = answer_rc,
                                                .is_full = is_full,
                                                .destroy = destroy_driver};
    self->ud_driver =
        (struct transport_driver){.has_async_params = true, .offer = offer_ud, .answer = answer_ud};
    self->device_manager = device_manager_new(loop, settings, quota, next_rotation++);
    self->ud_state.device_manager = self->device_manager;
    self->ud_state.reorder_budget.limit = REORDER_BUDGET_BYTES;
    if (self->device_manager != nullptr)
        self->ud_state.qp_set = ud_qp_set_new(self->device_manager);
    if (self->ud_state.qp_set != nullptr)
        return &self->rc_driver;
    destroy_driver(&self->rc_driver);
    return nullptr;
}

struct transport_driver *rdma_driver_get_ud_driver(struct transport_driver *driver)
{
    return &rdma_driver_from_rc(driver)->ud_driver;
}

size_t rdma_driver_count_blocking_tasks(const struct transport_driver *driver)
{
    const struct device_manager *manager = rdma_driver_from_rc(driver)->device_manager;
    return blocking_pool_get_pending_count(manager->cq_groups.blocking_pool);
}
