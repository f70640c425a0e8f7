/* rdma/common/settings.h: the options of the [rdma] section. A plain value. */
#pragma once
#include "base/util.h"

enum rdma_queue_pairs {
    RDMA_QUEUE_PAIRS_AUTO,
    RDMA_QUEUE_PAIRS_CONNECTED,
    RDMA_QUEUE_PAIRS_DATAGRAM /* UD only, if the peer supports it */
};

struct rdma_settings {
    enum rdma_queue_pairs queue_pairs;
    unsigned workers;        /* how many share the pin budget; 0 counts as 1 */
    char device[256];        /* names, separated by commas or spaces; empty allows all */
    unsigned port;           /* 0: automatic */
    int gid_index;           /* -1: automatic */
    uint16_t pkey;           /* 0: automatic */
    unsigned mtu_bytes;      /* 0: the largest that both ports allow */
    unsigned dscp;           /* 0 to 63 */
    unsigned service_level;  /* 0 to 15 */
    uint64_t ack_timeout_us; /* rounded up to what the hardware can express */
    unsigned retries;        /* 0 to 7 */
    unsigned rnr_retries;    /* 0 to 6. Credits prevent RNR, so 0 exposes a credit bug */
    unsigned slots;          /* receive slots for payload */
    size_t slot_bytes;
    bool bulk; /* grant and use buffers for RDMA WRITE */
};
