/* Injects random network faults into the UD datagrams of the scale tests, using fake.prng. */
#pragma once
#include "base/util.h"

/* A test may change these at any time. */
struct scale_faults {
    unsigned loss_percent, delay_percent, duplicate_percent;
    unsigned invalid_percent; /* extra copies that are truncated or have a wrong address */
    unsigned tamper_percent;  /* modified copies with a valid flow_id; only AEAD detects them */

    size_t forced_losses; /* the number of next datagrams to drop */

    uint64_t delay_max_us; /* also applies to copies */

    size_t flood_count; /* copies of the first full-size datagram to deliver in each step */
};

extern struct scale_faults faults;

/* Starts with no faults. Call it after fake_reset(). */
void faults_init(void);
void faults_deinit(void);

void faults_deliver_datagrams(uint64_t now_ns);

/* Returns UINT64_MAX if no datagram is in flight. */
uint64_t faults_get_next_arrival_ns(void);
