/* Plays the peer of a shm transport of either role: it writes arbitrary bytes to the shared queues,
 * and replaces its replay log. A reference model predicts which descriptors the transport delivers,
 * how it fails, and when it may send. */
#include "fuzz.h"
#include "script.h"
#include "support/prng.h"
#include "support/transport_owner.h"
#include "transport/shm.h"
#include "transport/shm_bootstrap.h"

#include <event2/event.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr uint32_t QUEUE_DEPTH = 256;
constexpr size_t LOG_SIZE = KIB(4);
constexpr size_t LOG_COUNT_MAX = 6;
constexpr uint8_t FIELD_TOKEN = 1;

/* The layout is part of the protocol, so it is declared here independently of shm.c. */
struct shm_fuzz_descriptor {
    uint64_t acked, offset;
    uint32_t position, len;
    uint8_t ping, pong, log_generation, unused[5];
};

struct shm_fuzz_queue {
    uint32_t produced, producer_waits, unused_1[14];
    uint32_t consumed, unused_2[15];
    uint32_t consumer_sleeps, unused_3[15];
};

/* Index 0 is the direction from the initiator. */
struct shm_fuzz_layout {
    struct shm_fuzz_queue queues[2];
    uint8_t unused[4096 - 2 * sizeof(struct shm_fuzz_queue)];
    struct shm_fuzz_descriptor descriptors[2][QUEUE_DEPTH];
};

/* In the order in which the responder passes them. */
enum shm_fuzz_fd_index {
    FD_REPLAY_LOG,
    FD_QUEUES,
    FD_INITIATOR_WAKEUP,
    FD_RESPONDER_WAKEUP,
    FD_COUNT
};

enum shm_fuzz_fault {
    FAULT_NONE,
    FAULT_LOG_CAN_SHRINK,
    FAULT_LOG_IS_EMPTY,
    FAULT_QUEUES_CAN_SHRINK, /* these two apply only when the peer is the responder */
    FAULT_QUEUES_ARE_SHORT
};

struct shm_fuzz_peer {
    struct transport_owner owner; /* of the transport under test */
    struct shm_bootstrap_token token;
    int socket, fds[FD_COUNT];
    struct shm_fuzz_layout *shared;
    struct shm_fuzz_queue *to_transport, *from_transport;
    struct shm_fuzz_descriptor *descriptors_to_transport, *descriptors_from_transport;
    uint32_t written; /* descriptors that the peer has written */
    size_t log_count; /* replay logs that the peer has passed */
    enum shm_fuzz_fault log_faults[LOG_COUNT_MAX];

    /* The model of the transport. */
    uint32_t read, sent; /* descriptors consumed and produced */
    size_t received_log_count, mapped_log_index;
    uint8_t mapped_generation, own_generation;
    bool is_send_blocked;
};

/* The log with index N contains the bytes from offset N, so that a stale mapping is detected. */
static uint8_t log_bytes[LOG_SIZE + LOG_COUNT_MAX];

static size_t get_log_size(size_t index)
{
    return index % 2 == 0 ? LOG_SIZE : LOG_SIZE / 2;
}

static int create_memfd(size_t size, bool can_shrink)
{
    int fd = memfd_create("fuzz", MFD_ALLOW_SEALING);
    fuzz_require(ftruncate(fd, (off_t)size) == 0);
    fuzz_require(can_shrink || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    return fd;
}

static int create_log(struct shm_fuzz_peer *peer, enum shm_fuzz_fault fault)
{
    size_t index = peer->log_count++;
    size_t size = fault == FAULT_LOG_IS_EMPTY ? 0 : get_log_size(index);
    int fd = create_memfd(size, fault == FAULT_LOG_CAN_SHRINK);
    fuzz_require(write(fd, log_bytes + index, size) == (ssize_t)size);
    peer->log_faults[index] = fault;
    return fd;
}

static void send_log(struct shm_fuzz_peer *peer, enum shm_fuzz_fault fault)
{
    int fd = create_log(peer, fault);
    fuzz_require(shm_bootstrap_send_fds(peer->socket, &peer->token, &fd, 1));
    close(fd);
}

/* The transport's log must not be writable by its peer. */
static void receive_log(const struct shm_fuzz_peer *peer)
{
    int fd = -1;
    fuzz_require(shm_bootstrap_receive_fds(peer->socket, &peer->token, &fd, 1));
    fuzz_require((fcntl(fd, F_GET_SEALS) & F_SEAL_FUTURE_WRITE) != 0);
    close(fd);
}

/* Both return false if the transport rejects the peer. */
static bool connect_as_responder(struct shm_fuzz_peer *peer, struct transport_driver *driver,
                                 enum shm_fuzz_fault fault)
{
    struct transport_owner *owner = &peer->owner;
    uint8_t buffer[TRANSPORT_OFFER_MAX];
    struct writer offer = writer_from_buffer(buffer, sizeof buffer);
    owner->transport = driver->offer(driver, &owner->setup, &offer, &owner->err);
    fuzz_require(owner->transport != nullptr);

    memcpy(&peer->token, buffer + offer.len - sizeof peer->token, sizeof peer->token);
    peer->fds[FD_REPLAY_LOG] = create_log(peer, fault);
    peer->fds[FD_QUEUES] = create_memfd(sizeof *peer->shared - (fault == FAULT_QUEUES_ARE_SHORT),
                                        fault == FAULT_QUEUES_CAN_SHRINK);
    peer->fds[FD_INITIATOR_WAKEUP] = eventfd(0, EFD_NONBLOCK);
    peer->fds[FD_RESPONDER_WAKEUP] = eventfd(0, EFD_NONBLOCK);
    peer->socket = shm_bootstrap_connect(&peer->token, nullptr, peer->fds, FD_COUNT, &owner->err);
    if (!owner->transport->ops->connect(owner->transport, (struct cursor){}, &owner->err))
        return false;
    receive_log(peer);
    return true;
}

static bool connect_as_initiator(struct shm_fuzz_peer *peer, struct transport_driver *driver,
                                 enum shm_fuzz_fault fault)
{
    struct transport_owner *owner = &peer->owner;
    struct shm_bootstrap bootstrap;
    fuzz_require(shm_bootstrap_listen(&bootstrap, nullptr, &owner->err));
    uint8_t buffers[2][TRANSPORT_OFFER_MAX];
    struct writer offer = writer_from_buffer(buffers[0], sizeof buffers[0]);
    struct writer reply = writer_from_buffer(buffers[1], sizeof buffers[1]);
    writer_put_field(&offer, FIELD_TOKEN, &bootstrap.token, sizeof bootstrap.token);
    owner->transport = driver->answer(
        driver, &owner->setup, cursor_from_bytes(buffers[0], offer.len), &reply, &owner->err);
    peer->socket = shm_bootstrap_accept(&bootstrap, peer->fds, FD_COUNT, &owner->err);
    fuzz_require(owner->transport != nullptr && peer->socket >= 0);

    peer->token = bootstrap.token;
    send_log(peer, fault);
    shm_bootstrap_close(&bootstrap);
    run_loop_iteration(owner->setup.loop);
    return !owner->failed;
}

/* Returns false if no log is waiting on the socket, or the next one is invalid. */
static bool model_map_next_log(struct shm_fuzz_peer *peer)
{
    if (peer->received_log_count == peer->log_count)
        return false;
    size_t index = peer->received_log_count++;
    if (peer->log_faults[index] != FAULT_NONE)
        return false;
    peer->mapped_log_index = index;
    peer->mapped_generation++;
    return true;
}

/* Appends the expected messages to `transcript`. Returns false, and sets *failure, if the transport
 * must fail. */
static bool model_read_queue(struct shm_fuzz_peer *peer, struct buffer *transcript,
                             enum transport_failure *failure)
{
    *failure = TRANSPORT_PROTOCOL_ERROR;
    if (peer->to_transport->produced - peer->read > QUEUE_DEPTH)
        return false;
    while (peer->read != peer->to_transport->produced) {
        const struct shm_fuzz_descriptor *descriptor =
            &peer->descriptors_to_transport[peer->read++ % QUEUE_DEPTH];
        while ((int8_t)(descriptor->log_generation - peer->mapped_generation) > 0) {
            if (!model_map_next_log(peer)) {
                *failure = TRANSPORT_LOST;
                return false;
            }
        }
        size_t log_size = get_log_size(peer->mapped_log_index);
        if (descriptor->len > log_size || descriptor->position > log_size - descriptor->len)
            return false;
        struct transport_message message = {.status = {.acked = descriptor->acked,
                                                       .ping = descriptor->ping,
                                                       .pong = descriptor->pong},
                                            .offset = descriptor->offset,
                                            .data = log_bytes + peer->mapped_log_index +
                                                    descriptor->position,
                                            .len = descriptor->len};
        transcript_add_message(transcript, &message);
    }
    return true;
}

static bool has_free_descriptor(const struct shm_fuzz_peer *peer)
{
    return peer->sent - peer->from_transport->consumed < QUEUE_DEPTH;
}

/* In one iteration the transport reads at most one message from its socket, and then its queue. */
static void run_transport(struct shm_fuzz_peer *peer, bool is_socket_closed)
{
    struct transport_owner *owner = &peer->owner;
    struct buffer expected = {};
    enum transport_failure failure;
    bool is_socket_readable = is_socket_closed || peer->received_log_count < peer->log_count;
    bool is_socket_valid = !is_socket_readable || model_map_next_log(peer);
    bool is_queue_valid = model_read_queue(peer, &expected, &failure);
    bool may_send_again = is_queue_valid && peer->is_send_blocked && has_free_descriptor(peer);
    owner->writable_count = 0;
    /* The transport may have stopped polling. */
    eventfd_write(peer->fds[owner->setup.is_initiator ? FD_INITIATOR_WAKEUP : FD_RESPONDER_WAKEUP],
                  1);
    fuzz_require(run_loop_iteration(owner->setup.loop));

    transport_owner_assert_received(owner, &expected);
    fuzz_require(owner->failed == (!is_queue_valid || !is_socket_valid));
    fuzz_require(!owner->failed || owner->failure == (is_queue_valid ? TRANSPORT_LOST : failure));
    fuzz_require(owner->writable_count == may_send_again);
    peer->is_send_blocked &= !may_send_again;
}

static void send_from_transport(struct shm_fuzz_peer *peer, size_t count)
{
    struct transport *transport = peer->owner.transport;
    for (; count > 0 && !peer->is_send_blocked; count--) {
        peer->is_send_blocked = !has_free_descriptor(peer);
        size_t accepted = transport->ops->send(transport, 0, transport->setup.replay.memory, 1);
        fuzz_require(accepted == !peer->is_send_blocked);
        if (accepted > 0)
            fuzz_require(
                peer->descriptors_from_transport[peer->sent++ % QUEUE_DEPTH].log_generation ==
                peer->own_generation);
    }
    transport->ops->flush(transport);
}

/* Does what an idle link does to its transport. */
static void free_idle_memory(struct shm_fuzz_peer *peer)
{
    struct transport *transport = peer->owner.transport;
    fuzz_require(replay_memory_discard_pages(&peer->owner.setup.replay));
    transport->ops->on_replay_discarded(transport);
    receive_log(peer);
    peer->own_generation++;
    transport->ops->trim(transport);
}

static void write_descriptors(struct shm_fuzz_peer *peer, struct cursor *script)
{
    struct shm_fuzz_descriptor descriptor;
    size_t log_size = get_log_size(peer->log_count - 1);
    sequence_write(cursor_read_u8(script), 0, (uint8_t *)&descriptor, sizeof descriptor);
    descriptor.len = (uint32_t)min(script_read_size(script, 12), log_size);
    descriptor.position = (uint32_t)min(script_read_size(script, 12), log_size - descriptor.len);
    descriptor.log_generation = (uint8_t)(peer->log_count - 1);
    if (script_should_inject_fault(script)) /* at the log's end, or where a 32-bit sum would wrap */
        descriptor.position = (uint32_t)(script_read_choice(script, 2) * log_size - descriptor.len +
                                         script_read_delta(script));
    if (script_should_inject_fault(script))
        descriptor.log_generation += (uint8_t)script_read_delta(script);
    for (size_t count = script_read_size(script, 8); count > 0; count--, descriptor.offset++)
        peer->descriptors_to_transport[peer->written++ % QUEUE_DEPTH] = descriptor;
    peer->to_transport->produced = peer->written;
}

enum shm_fuzz_step {
    STEP_WRITE_DESCRIPTORS,
    STEP_CORRUPT_BYTE,
    STEP_CORRUPT_COUNTER,
    STEP_CONSUME,
    STEP_SEND,
    STEP_REPLACE_LOG,
    STEP_FREE_IDLE_MEMORY,
    STEP_RUN,
    STEP_COUNT
};

static void run_step(struct shm_fuzz_peer *peer, struct cursor *script)
{
    enum shm_fuzz_step step = script_read_choice(script, STEP_COUNT);
    if (step == STEP_WRITE_DESCRIPTORS) {
        write_descriptors(peer, script);
    } else if (step == STEP_CORRUPT_BYTE) {
        size_t offset = cursor_read_u16(script) % sizeof *peer->shared;
        ((uint8_t *)peer->shared)[offset] = cursor_read_u8(script);
    } else if (step == STEP_CORRUPT_COUNTER) {
        struct shm_fuzz_queue *queue = &peer->shared->queues[script_read_choice(script, 2)];
        uint32_t *counts[] = {&queue->produced, &queue->producer_waits, &queue->consumed,
                              &queue->consumer_sleeps};
        uint32_t *count = counts[script_read_choice(script, COUNT_OF(counts))];
        *count = cursor_read_u32(script);
    } else if (step == STEP_CONSUME) {
        peer->from_transport->consumed = peer->sent - (uint32_t)script_read_size(script, 8);
    } else if (step == STEP_SEND) {
        send_from_transport(peer, script_read_size(script, 8));
    } else if (step == STEP_REPLACE_LOG && peer->log_count < LOG_COUNT_MAX) {
        bool is_faulty = script_should_inject_fault(script);
        send_log(peer,
                 is_faulty ? FAULT_LOG_CAN_SHRINK + script_read_choice(script, 2) : FAULT_NONE);
    } else if (step == STEP_FREE_IDLE_MEMORY) {
        free_idle_memory(peer);
    } else {
        run_transport(peer, false);
    }
}

static void run_script(struct shm_fuzz_peer *peer, struct cursor *script)
{
    size_t from_index = peer->owner.setup.is_initiator ? 0 : 1;
    peer->shared = mmap(nullptr, sizeof *peer->shared, PROT_READ | PROT_WRITE, MAP_SHARED,
                        peer->fds[FD_QUEUES], 0);
    fuzz_require(peer->shared != MAP_FAILED);
    peer->from_transport = &peer->shared->queues[from_index];
    peer->to_transport = &peer->shared->queues[1 - from_index];
    peer->descriptors_from_transport = peer->shared->descriptors[from_index];
    peer->descriptors_to_transport = peer->shared->descriptors[1 - from_index];
    peer->received_log_count = 1;
    while (script_has_input(script) && !peer->owner.failed)
        run_step(peer, script);
    shutdown(peer->socket, SHUT_WR);
    while (!peer->owner.failed)
        run_transport(peer, true);
    munmap(peer->shared, sizeof *peer->shared);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct loop loop;
    static struct transport_driver *driver;
    if (driver == nullptr) {
        loop_init(&loop, event_base_new(), 0);
        driver = shm_driver_new(nullptr);
        sequence_write(0, 0, log_bytes, sizeof log_bytes);
    }
    struct cursor script = cursor_from_bytes(data, size);
    bool is_initiator = script_read_choice(&script, 2) == 1;
    enum shm_fuzz_fault fault = FAULT_NONE;
    if (script_should_inject_fault(&script))
        fault = FAULT_LOG_CAN_SHRINK + script_read_choice(&script, is_initiator ? 4 : 2);

    struct shm_fuzz_peer peer = {};
    transport_owner_start(&peer.owner, &loop, is_initiator, ENCRYPT_NOTHING);
    bool is_connected = is_initiator ? connect_as_responder(&peer, driver, fault)
                                     : connect_as_initiator(&peer, driver, fault);
    fuzz_require(is_connected == (fault == FAULT_NONE));
    if (is_connected)
        run_script(&peer, &script);
    transport_owner_stop(&peer.owner);
    close(peer.socket);
    for (size_t i = 0; i < FD_COUNT; i++)
        close(peer.fds[i]);
    return 0;
}
