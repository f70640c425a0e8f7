/* peer/health_publisher.h: sends the health of our services to the peers that have dialed one
 * worker. Call only from that worker. */
#pragma once
#include "base/hash.h"
#include "mux/mux.h"

/* Must not move. */
struct health_publisher {
    struct list unhealthy;
    struct hash_table unhealthy_by_name;
    struct list notified, pending;      /* subscribers that have, and lack, the latest update */
    char latest_service[MUX_NAME_SIZE]; /* the subject of the latest update */
    bool latest_is_unhealthy;
};

/* One incoming link. Initialize `node` with list_init(), and unsubscribe with list_remove(). */
struct health_subscriber {
    struct list node;
    struct mux *mux;
};

void health_publisher_init(struct health_publisher *publisher);
void health_publisher_deinit(struct health_publisher *publisher);

/* Sends the currently unhealthy services on `mux`, and later every change. Borrows `mux`. */
void health_publisher_subscribe(struct health_publisher *publisher,
                                struct health_subscriber *subscriber, struct mux *mux);

/* Then call health_publisher_notify_batch() until it returns false. When out of memory, `service`
 * remains healthy for the peers, which then detect the failure from its refusals. */
void health_publisher_set_status(struct health_publisher *publisher, const char *service,
                                 bool is_unhealthy);
bool health_publisher_notify_batch(struct health_publisher *publisher);
