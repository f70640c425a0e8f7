/* rdma/verbs/device_scan.h: lists the usable ports and GIDs that the settings allow. */
#pragma once
#include "base/buffer.h"
#include "base/list.h"
#include "rdma/common/port.h"
#include "rdma/common/settings.h"

struct blocking_pool;

struct device_scan {
    struct buffer ports;     /* an array of struct rdma_port; the caller frees it */
    struct error port_error; /* the reason, if `ports` is empty */
    struct list opened;      /* newly opened devices; the caller owns their references */
};

/* Reuses the devices in `open_devices`, and sets `is_dead` on those that were removed. Does not
 * modify the list itself. Blocks: call it from a blocking task. */
void device_scan_run(struct device_scan *scan, const struct rdma_settings *settings,
                     const struct list *open_devices, struct blocking_pool *blocking_pool);
