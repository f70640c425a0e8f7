/* rdma/driver.h: creates the RC and UD transports. It is the public interface of rdma/. */
#pragma once
#include "event/loop.h"
#include "rdma/common/settings.h"
#include "rdma/setup/qp_quota.h"

/* Call once, before the first driver and before any thread that may read the environment starts. */
void rdma_driver_prepare_process(void);

/* Creates one worker's driver for TRANSPORT_RDMA; call it on that worker's thread. Borrows `quota`,
 * which all workers share. Opens no device until a link needs one. Destroying the driver waits
 * until its queue pairs are destroyed. Returns nullptr on failure. */
struct transport_driver *rdma_driver_new(struct loop *loop, const struct rdma_settings *settings,
                                         struct qp_quota *quota);

/* Returns the driver for TRANSPORT_DATAGRAM, which `driver` owns. */
struct transport_driver *rdma_driver_get_ud_driver(struct transport_driver *driver);

/* Returns the number of blocking verbs tasks that are queued or running. */
size_t rdma_driver_count_blocking_tasks(const struct transport_driver *driver);
