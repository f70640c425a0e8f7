/* Internals of the double. Unless noted otherwise, the caller of a function holds the lock. */
#pragma once
#include "base/list.h"
#include "double.h"

/* Fails the test with a printf-style message unless `condition` is true. */
#define require(condition, ...) ((condition) ? (void)0 : fake_fail_misuse(__VA_ARGS__))

/* Each holds the lock until the end of the enclosing block. */
#define LOCKED [[gnu::cleanup(fake_unlock), maybe_unused]] const bool locked = fake_lock(nullptr)
#define LOCKED_AND_MAY_SLEEP                                                                       \
    [[gnu::cleanup(fake_unlock), maybe_unused]] const bool locked = fake_lock(__func__)

constexpr int FAKE_EVENTS = 8;
constexpr int FAKE_MAX_SGE = 2;
constexpr int FAKE_POISON = 0xdb;

struct fake_context {
    struct ibv_context context;
    struct list node;
    enum ibv_event_type events[FAKE_EVENTS];
    size_t events_raised, events_read;
    size_t children; /* live objects */
    bool dead;       /* its device was reset */
    bool fatal_event_read;
};

struct fake_mr {
    struct ibv_mr mr;
    struct list node;
    unsigned access;
    size_t pinned_bytes;
};

struct fake_completion {
    struct list node;
    struct ibv_wc wc;
    struct fake_qp *qp;         /* nullptr after the queue pair is destroyed */
    uint64_t frees_sends_below; /* polling it frees the sends with a lower `number` */
};

enum fake_arming {
    FAKE_UNARMED,
    FAKE_ARMED_FOR_SOLICITED,
    FAKE_ARMED_FOR_ALL
};

struct fake_cq {
    struct ibv_cq cq;
    struct list node;
    struct list completions;
    int count;
    size_t reserved_entries; /* the total depth of the work queues that use it */
    size_t pinned_bytes;
    unsigned unread_events, unacknowledged;
    enum fake_arming arming;
};

struct fake_qp {
    struct ibv_qp qp;
    struct list node;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr init_attr, rtr_attr, rts_attr;
    struct list receives, sends, delivered; /* of struct fake_wr */
    bool stalled;
    uint32_t receive_count;
    uint64_t sends_posted, sends_freed;
    size_t pinned_bytes;
};

struct fake_ah {
    struct ibv_ah ah;
    struct ibv_ah_attr path;
};

struct fake_wr {
    struct list node;
    struct ibv_send_wr request;
    struct ibv_sge sges[FAKE_MAX_SGE];
    uint64_t number; /* its sequence number in the send queue */
    bool copied;     /* sent inline, so the program may reuse its buffers */
    uint64_t arrival_ns;
    uint64_t retransmit_ns;       /* set if the send was lost */
    uint64_t retry_deadline_step; /* set if the send has no route */
    size_t len;
    uint8_t snapshot[]; /* the payload at the time of posting */
};

extern struct list fake_contexts, fake_cqs, fake_qps;

static inline struct fake_context *fake_context_from_ibv(struct ibv_context *context)
{
    return container_of(context, struct fake_context, context);
}

static inline struct fake_device *fake_device_from_context(const struct ibv_context *context)
{
    return container_of(context->device, struct fake_device, device);
}

static inline struct fake_cq *fake_cq_from_ibv(struct ibv_cq *cq)
{
    return container_of(cq, struct fake_cq, cq);
}

static inline struct fake_wr *fake_wr_from_node(struct list *node)
{
    return container_of(node, struct fake_wr, node);
}

static inline uint8_t *fake_pointer_from_address(uint64_t address)
{
    return (uint8_t *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* calls.c */
/* Call these two without the lock. `sleeping_call` is the caller's name if it can sleep. */
bool fake_lock(const char *sleeping_call);
void fake_run_call_hook(enum fake_call call, size_t requests);
void fake_unlock(const bool *);
[[noreturn, gnu::format(printf, 1, 2)]] void fake_fail_misuse(const char *format, ...);
/* Counts a call. Returns true and sets errno if it is call number fake.failing_call. */
bool fake_should_fail_call(void);
/* The same for a call that enters the kernel, which also fails after a device reset. */
bool fake_should_fail_command(struct ibv_context *context);
/* libibverbs reads its environment variables once, in the first ibv_get_device_list(). */
void fake_read_environment(void);
bool fake_should_fail_destroy(struct ibv_context *context);
void *fake_allocate(size_t size);
/* Allocate and free an object that counts in fake.live_objects. `context` may be nullptr. */
void *fake_create_object(struct ibv_context *context, size_t size);
void fake_destroy_object(struct ibv_context *context, void *object);

static inline void require_port(uint32_t port_num)
{
    require(port_num == 1, "port_num is %u, expected 1", port_num);
}

/* memory.c */
/* Returns false and sets errno if `bytes` more would exceed the host's lock_limit_bytes. */
bool fake_pin(const struct ibv_context *context, size_t bytes);
void fake_unpin(const struct ibv_context *context, size_t bytes);
/* Returns the region of `pd` that has `key`, contains the range and allows `access`, or nullptr. */
const struct fake_mr *fake_find_region(const struct ibv_pd *pd, uint32_t key, uint64_t address,
                                       size_t len, unsigned access);

/* completions.c */
void fake_complete_send(struct fake_qp *qp, const struct fake_wr *wr, enum ibv_wc_status status);
void fake_complete_receive(struct fake_qp *qp, const struct fake_wr *wr, enum ibv_wc_status status,
                           size_t len, bool solicited);
void fake_orphan_completions(const struct fake_qp *qp, struct ibv_cq *queue);
void fake_hang_up_channels(const struct ibv_context *context);
int fake_poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *out);
int fake_arm_cq(struct ibv_cq *cq, int solicited_only);

/* work_requests.c */
int fake_post_send(struct ibv_qp *qp, struct ibv_send_wr *request,
                   struct ibv_send_wr **bad_request);
int fake_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request,
                   struct ibv_recv_wr **bad_request);
bool fake_is_region_in_use(const struct fake_mr *mr);
void fake_free_sends(struct fake_qp *qp, uint64_t below);
void fake_discard_requests(struct fake_qp *qp);
void fake_fail_qp(struct fake_qp *qp, enum ibv_wc_status first, bool flush);

/* routes.c */
/* Returns the kernel's result for `path` in an RTR transition or ibv_create_ah(): 0 or an errno. */
int fake_check_route(const struct fake_device *device, const struct ibv_ah_attr *path);
/* Returns false if ARP resolution times out. It may block, so call it without the lock. */
bool fake_resolve_neighbor(const struct ibv_context *context);
/* Returns the RC queue pair that a message of `len` bytes reaches, or nullptr. */
struct fake_qp *fake_find_destination(const struct fake_qp *from, size_t len);
bool fake_is_datagram_routable(const struct fake_qp *from, const struct ibv_ah_attr *path,
                               const struct fake_qp *to, size_t len);

/* datagrams.c */
/* The send succeeds even if the datagram is dropped. */
void fake_send_datagram(const struct fake_qp *from, const struct fake_wr *wr);
void fake_receive_datagram(struct fake_qp *to, const uint8_t *bytes, size_t len);

/* queue_pairs.c */
struct fake_qp *fake_find_qp(uint32_t number);

/* fabric.c */
/* Copies `message` to the oldest posted receive of `to`, which must exist. */
void fake_receive_send(struct fake_qp *to, const uint8_t *message, size_t len, bool solicited);
/* Advances every queue pair by one random step. Returns false if none has pending work. */
bool fake_step_all(void);
/* Sets `wr->arrival_ns` from fake.wire. */
void fake_schedule_arrival(const struct fake_qp *qp, struct fake_wr *wr);
