#include "fault_injection.h"

#include "../double/double.h"
#include "base/list.h"
#include "rdma/ud/ud_packet.h"
#include "rdma/ud/ud_qp.h"
#include "support/allocations.h"

#include <stdlib.h>
#include <string.h>

/* Lets tamper_with_datagram() lengthen a datagram. */
constexpr int TAILROOM_BYTES = 16;

struct in_flight_datagram {
    struct list node;
    uint64_t arrival_ns;
    struct fake_datagram datagram;
    uint8_t bytes[];
};

struct scale_faults faults;

static struct list in_flight = {&in_flight, &in_flight}; /* sorted by arrival_ns */
static struct in_flight_datagram *flood_datagram;
static uint64_t previous_flow_id;

static struct in_flight_datagram *datagram_from_node(struct list *node)
{
    return container_of(node, struct in_flight_datagram, node);
}

static bool draw_percent(unsigned percent)
{
    return percent > 0 && prng_next_below(&fake.prng, 100) < percent;
}

static struct in_flight_datagram *copy_datagram(const struct fake_datagram *datagram)
{
    allocations_set_paused(true);
    struct in_flight_datagram *queued = calloc(1, sizeof *queued + datagram->len + TAILROOM_BYTES);
    allocations_set_paused(false);
    assert_non_null(queued);
    queued->datagram = *datagram;
    queued->datagram.bytes = memcpy(queued->bytes, datagram->bytes, datagram->len);
    return queued;
}

static struct in_flight_datagram *enqueue_datagram(const struct fake_datagram *datagram,
                                                   bool delayed)
{
    struct in_flight_datagram *queued = copy_datagram(datagram);
    queued->arrival_ns = fake.hosts[0].now_ns;
    if (delayed)
        queued->arrival_ns += 1000 * (prng_next_size(&fake.prng, faults.delay_max_us + 1) - 1);
    struct list *successor = &in_flight;
    while (successor->prev != &in_flight &&
           datagram_from_node(successor->prev)->arrival_ns > queued->arrival_ns)
        successor = successor->prev;
    list_append(successor, &queued->node);
    return queued;
}

static void invalidate_datagram(struct in_flight_datagram *queued)
{
    size_t variant = prng_next_below(&fake.prng, 3);
    queued->bytes[queued->datagram.len - 1] ^= 1;
    if (variant == 0)
        queued->datagram.len = prng_next_below(&fake.prng, UD_PACKET_HEADER_SIZE);
    else if (variant == 1)
        queued->bytes[prng_next_below(&fake.prng, sizeof(uint64_t))] ^= 1;
    else
        queued->datagram.queue_key ^= 1;
}

static void tamper_with_datagram(struct in_flight_datagram *queued)
{
    struct prng *prng = &fake.prng;
    struct cursor in = cursor_from_bytes(queued->bytes, queued->datagram.len);
    struct ud_packet packet;
    assert_true(ud_packet_decode(&in, &packet));
    size_t variant = prng_next_below(prng, 6);
    if (variant == 0)
        packet.number += prng_next_size(prng, MIB(1));
    else if (variant == 1)
        packet.key_generation += (uint16_t)(prng_next_size(prng, 40) - 2);
    else if (variant == 2)
        packet.flow_id = previous_flow_id;
    ud_packet_encode(&packet, queued->bytes);
    if (variant == 3)
        queued->datagram.len += prng_next_size(prng, TAILROOM_BYTES);
    else if (variant == 4)
        queued->datagram.len -= prng_next_size(prng, queued->datagram.len);
    else if (variant == 5)
        queued->bytes[prng_next_size(prng, queued->datagram.len) - 1] ^=
            (uint8_t)prng_next_size(prng, 255);
}

/* Modified copies are queued first, so that they can arrive before the original. */
static void inject_faults(const struct fake_datagram *datagram)
{
    if (draw_percent(faults.invalid_percent))
        invalidate_datagram(enqueue_datagram(datagram, draw_percent(50)));
    if (draw_percent(faults.tamper_percent))
        tamper_with_datagram(enqueue_datagram(datagram, draw_percent(50)));
    if (faults.forced_losses > 0)
        faults.forced_losses--;
    else if (!draw_percent(faults.loss_percent))
        enqueue_datagram(datagram, draw_percent(faults.delay_percent));
    if (draw_percent(faults.duplicate_percent))
        enqueue_datagram(datagram, true);
    if (flood_datagram == nullptr && faults.flood_count > 0 && datagram->len == UD_MAX_PACKET_BYTES)
        flood_datagram = copy_datagram(datagram);
    previous_flow_id = ud_packet_peek_flow_id(datagram->bytes, datagram->len);
}

void faults_init(void)
{
    faults = (struct scale_faults){};
    fake.intercept = inject_faults;
}

void faults_deinit(void)
{
    for (struct list *node; (node = list_pop(&in_flight)) != nullptr;)
        free(datagram_from_node(node));
    free(flood_datagram);
    flood_datagram = nullptr;
}

static bool has_arrival(uint64_t now_ns)
{
    return !list_is_empty(&in_flight) && datagram_from_node(in_flight.next)->arrival_ns <= now_ns;
}

/* The regular datagrams arrive at a random position within the flood. */
void faults_deliver_datagrams(uint64_t now_ns)
{
    size_t flood = flood_datagram != nullptr ? faults.flood_count : 0;
    size_t before = flood > 0 ? prng_next_below(&fake.prng, flood) : 0;
    for (size_t i = 0; i < before; i++)
        fake_deliver_datagram(&flood_datagram->datagram);
    while (has_arrival(now_ns)) {
        struct in_flight_datagram *queued = datagram_from_node(list_pop(&in_flight));
        fake_deliver_datagram(&queued->datagram);
        free(queued);
    }
    for (size_t i = before; i < flood; i++)
        fake_deliver_datagram(&flood_datagram->datagram);
}

uint64_t faults_get_next_arrival_ns(void)
{
    if (flood_datagram != nullptr && faults.flood_count > 0)
        return 0;
    return list_is_empty(&in_flight) ? UINT64_MAX : datagram_from_node(in_flight.next)->arrival_ns;
}
