#include "server/restart/saved_state.h"

#include "server/restart/restart_ipc.h"

#include <stdlib.h>

constexpr size_t RECORD_SIZE_MAX = 1024;
constexpr size_t RECORD_HEADER_SIZE = 3;
constexpr size_t NAME_SIZE = 512;

/* Wire values. A later release may add types, and append to any record. */
enum record_type : uint8_t {
    RECORD_SECTION = 1,
    RECORD_ADDRESS,
    RECORD_STICKY,
    RECORD_EJECTION,
    RECORD_HEALTH,
    RECORD_HISTORY
};

enum health_flag : uint8_t {
    HEALTH_FLAG_WAS_EVER_HEALTHY = 1,
    HEALTH_FLAG_PROVISIONAL = 2
};

struct saved_state *saved_state_new(void)
{
    struct saved_state *state = calloc(1, sizeof *state);
    if (state != nullptr)
        list_init(&state->sections);
    return state;
}

void saved_state_free(struct saved_state *state)
{
    if (state == nullptr)
        return;
    hash_table_clear(&state->by_name);
    for (struct list *node; (node = list_pop(&state->sections)) != nullptr;) {
        struct saved_section *section = container_of(node, struct saved_section, node);
        saved_targets_deinit(&section->targets);
        address_map_clear(&section->health.records);
        buffer_free(&section->addresses);
        address_map_clear(&section->history);
        free(section);
    }
    free(state);
}

struct saved_section *saved_state_find_section(const struct saved_state *state,
                                               enum saved_kind kind, const char *name)
{
    hash_for_each (node, &state->by_name, hash_string(HASH_SEED, name)) {
        struct saved_section *section = container_of(node, struct saved_section, name_node);
        if (section->kind == kind && strcmp(section->name, name) == 0)
            return section;
    }
    return nullptr;
}

struct saved_section *saved_state_find_or_add_section(struct saved_state *state,
                                                      enum saved_kind kind, const char *name)
{
    struct saved_section *section = saved_state_find_section(state, kind, name);
    if (section != nullptr)
        return section;
    size_t name_size = strlen(name) + 1;
    section = calloc(1, sizeof *section + name_size);
    if (section == nullptr)
        return nullptr;
    section->kind = kind;
    memcpy(section->name, name, name_size);
    saved_targets_init(&section->targets);
    address_map_init(&section->health.records);
    address_map_init(&section->history);
    list_append(&state->sections, &section->node);
    hash_table_insert(&state->by_name, &section->name_node, hash_string(HASH_SEED, name));
    return section;
}

/* Encoding */

struct state_encoder {
    saved_state_send_fn *send;
    void *user;
    uint64_t now_ms;
    bool failed;
    struct writer body, record;
    uint8_t body_bytes[RESTART_MESSAGE_MAX - sizeof(enum restart_message_type)];
    uint8_t record_bytes[RECORD_SIZE_MAX];
};

static void flush_body(struct state_encoder *encoder)
{
    if (encoder->body.len > 0 && !encoder->failed)
        encoder->failed = !encoder->send(encoder->user, &encoder->body);
    encoder->body.len = 0;
}

/* Moves encoder->record to the body. */
static void finish_record(struct state_encoder *encoder, enum record_type type)
{
    if (encoder->body.len + RECORD_HEADER_SIZE + encoder->record.len > encoder->body.capacity)
        flush_body(encoder);
    if (!encoder->record.failed)
        writer_put_field(&encoder->body, type, encoder->record_bytes, encoder->record.len);
    encoder->record = writer_from_buffer(encoder->record_bytes, sizeof encoder->record_bytes);
}

static void encode_text(struct writer *out, const char *text)
{
    size_t len = strlen(text);
    writer_put_u16(out, (uint16_t)len);
    writer_put_bytes(out, text, len);
}

/* An IP address is binary, because a DNS answer has port 0 and can have a scope. */
static void encode_address(struct writer *out, const struct address *address)
{
    struct ip_port ip_port = address_to_ip_port(address);
    writer_put_u8(out, address->any.sa_family == AF_UNIX);
    if (address->any.sa_family == AF_UNIX) {
        encode_text(out, address_format(address).text);
        return;
    }
    restart_encode_ip_port(out, &ip_port);
    writer_put_u32(out, address->any.sa_family == AF_INET6 ? address->v6.sin6_scope_id : 0);
}

/* Times are relative, since the processes can be in different time namespaces. */
static void encode_ejection(struct writer *out, const struct saved_ejection *saved, uint64_t now_ms)
{
    const struct ejection *ejection = &saved->ejection;
    encode_address(out, &saved->entry.address);
    writer_put_u8(out, (uint8_t)ejection->state);
    writer_put_u8(out, (uint8_t)ejection->consecutive_failures);
    writer_put_u32(out, ejection->duration_ms);
    writer_put_u64(out, now_ms - min(ejection->since_ms, now_ms));
    writer_put_u32(out, (uint32_t)(max(ejection->until_ms, now_ms) - now_ms));
    encode_text(out, saved->name);
}

static void encode_health(struct writer *out, const struct health_record *record)
{
    encode_address(out, &record->entry.address);
    writer_put_u8(out, record->status);
    writer_put_u8(out, record->consecutive_mismatches);
    writer_put_u8(out, (uint8_t)((record->was_ever_healthy ? HEALTH_FLAG_WAS_EVER_HEALTHY : 0) |
                                 (record->is_provisional ? HEALTH_FLAG_PROVISIONAL : 0)));
    encode_text(out, record->failure_reason.text);
}

static void encode_section(struct state_encoder *encoder, const struct saved_section *section)
{
    struct writer *out = &encoder->record;
    writer_put_u8(out, section->kind);
    encode_text(out, section->name);
    writer_put_u64(out, section->targets.settings_hash);
    writer_put_u64(out, section->health.probe_hash);
    writer_put_u8(out, section->health.all_unhealthy);
    finish_record(encoder, RECORD_SECTION);

    const struct address *addresses = (const void *)section->addresses.data;
    for (size_t i = 0; i < section->addresses.len / sizeof *addresses; i++) {
        encode_address(out, &addresses[i]);
        finish_record(encoder, RECORD_ADDRESS);
    }
    address_map_for_each (const struct address_entry, entry, &section->history) {
        encode_address(out, &entry->address);
        finish_record(encoder, RECORD_HISTORY);
    }
    if (section->targets.sticky_address.any.sa_family != AF_UNSPEC) {
        encode_address(out, &section->targets.sticky_address);
        finish_record(encoder, RECORD_STICKY);
    }
    address_map_for_each (const struct saved_ejection, saved, &section->targets.ejections) {
        encode_ejection(out, saved, encoder->now_ms);
        finish_record(encoder, RECORD_EJECTION);
    }
    address_map_for_each (const struct health_record, record, &section->health.records) {
        encode_health(out, record);
        finish_record(encoder, RECORD_HEALTH);
    }
}

bool saved_state_encode(const struct saved_state *state, uint64_t now_ms, saved_state_send_fn *send,
                        void *user)
{
    struct state_encoder encoder = {.send = send, .user = user, .now_ms = now_ms};
    encoder.body = writer_from_buffer(encoder.body_bytes, sizeof encoder.body_bytes);
    encoder.record = writer_from_buffer(encoder.record_bytes, sizeof encoder.record_bytes);
    list_for_each (node, &state->sections)
        encode_section(&encoder, container_of(node, struct saved_section, node));
    flush_body(&encoder);
    return !encoder.failed;
}

/* Decoding */

static void decode_text(struct cursor *in, char *out, size_t size)
{
    size_t len = cursor_read_u16(in);
    const uint8_t *bytes = cursor_read_bytes(in, len);
    struct cursor text = cursor_from_bytes(bytes, in->failed ? 0 : len);
    cursor_read_string(&text, out, size);
    in->failed |= text.failed;
}

static struct address decode_unix_address(struct cursor *in)
{
    char text[ADDRESS_TEXT_SIZE];
    struct endpoint endpoint;
    struct address address = {};
    struct error ignored;
    decode_text(in, text, sizeof text);
    in->failed |=
        !endpoint_parse(text, &endpoint, &ignored) || !endpoint_to_address(&endpoint, &address);
    return address;
}

static struct address decode_address(struct cursor *in)
{
    if (cursor_read_u8(in) != 0)
        return decode_unix_address(in);
    struct ip_port ip_port;
    restart_decode_ip_port(in, &ip_port);
    struct address address = address_from_ip(ip_port.ip, ip_port.ip_len, ip_port.port);
    uint32_t scope_id = cursor_read_u32(in);
    if (address.any.sa_family == AF_INET6)
        address.v6.sin6_scope_id = scope_id;
    return address;
}

/* Returns nullptr if the section's records must be skipped. */
static struct saved_section *decode_section(struct saved_state *state, struct cursor in)
{
    char name[NAME_SIZE];
    uint8_t kind = cursor_read_u8(&in);
    decode_text(&in, name, sizeof name);
    uint64_t settings_hash = cursor_read_u64(&in);
    uint64_t probe_hash = cursor_read_u64(&in);
    bool all_unhealthy = cursor_read_u8(&in) != 0;
    if (in.failed || kind > SAVED_HOST)
        return nullptr;
    struct saved_section *section = saved_state_find_or_add_section(state, kind, name);
    if (section != nullptr) {
        section->targets.settings_hash = settings_hash;
        section->health.probe_hash = probe_hash;
        section->health.all_unhealthy = all_unhealthy;
    }
    return section;
}

static void decode_ejection(struct saved_targets *targets, const struct address *address,
                            struct cursor in, uint64_t now_ms)
{
    char name[OUTLIER_NAME_SIZE];
    uint8_t state = cursor_read_u8(&in);
    uint32_t failure_count = cursor_read_u8(&in);
    uint32_t duration_ms = cursor_read_u32(&in);
    uint64_t age_ms = cursor_read_u64(&in);
    uint32_t remaining_ms = cursor_read_u32(&in);
    decode_text(&in, name, sizeof name);
    if (in.failed || state > EJECTION_HALF_OPEN_PENDING)
        return;
    struct saved_ejection *saved =
        address_map_find_or_add(&targets->ejections, address, sizeof *saved);
    if (saved == nullptr)
        return;
    saved->ejection =
        (struct ejection){.state = state,
                          .consecutive_failures = min(failure_count, EJECTION_FAILURE_THRESHOLD),
                          .duration_ms = min(duration_ms, EJECTION_MAX_MS),
                          .since_ms = now_ms - min(age_ms, now_ms),
                          .until_ms = now_ms + min(remaining_ms, EJECTION_MAX_MS)};
    memcpy(saved->name, name, strlen(name) + 1);
}

static void decode_health(struct health_state *health, const struct address *address,
                          struct cursor in)
{
    struct error failure_reason = {};
    uint8_t status = cursor_read_u8(&in);
    uint8_t mismatch_count = cursor_read_u8(&in);
    uint8_t flags = cursor_read_u8(&in);
    decode_text(&in, failure_reason.text, sizeof failure_reason.text);
    if (in.failed || status >= BACKEND_HEALTH_COUNT)
        return;
    struct health_record *record =
        address_map_find_or_add(&health->records, address, sizeof *record);
    if (record == nullptr)
        return;
    record->status = status;
    record->consecutive_mismatches = mismatch_count;
    record->was_ever_healthy = (flags & HEALTH_FLAG_WAS_EVER_HEALTHY) != 0;
    record->is_provisional = (flags & HEALTH_FLAG_PROVISIONAL) != 0;
    record->failure_reason = failure_reason;
}

/* Every record within a section starts with an address. */
static void decode_record(struct saved_section *section, uint8_t type, struct cursor in,
                          uint64_t now_ms)
{
    struct address address = decode_address(&in);
    if (in.failed)
        return;
    if (type == RECORD_ADDRESS && address.any.sa_family != AF_UNIX)
        buffer_append(&section->addresses, &address, sizeof address);
    else if (type == RECORD_HISTORY && address.any.sa_family != AF_UNIX)
        address_map_find_or_add(&section->history, &address, sizeof(struct address_entry));
    else if (type == RECORD_STICKY)
        section->targets.sticky_address = address;
    else if (type == RECORD_EJECTION)
        decode_ejection(&section->targets, &address, in, now_ms);
    else if (type == RECORD_HEALTH)
        decode_health(&section->health, &address, in);
}

void saved_state_decode(struct saved_state *state, struct cursor body, uint64_t now_ms)
{
    uint8_t type = 0;
    struct cursor record;
    while (cursor_read_field(&body, &type, &record)) {
        if (type == RECORD_SECTION)
            state->decoded_section = decode_section(state, record);
        else if (state->decoded_section != nullptr)
            decode_record(state->decoded_section, type, record, now_ms);
    }
    if (body.failed) /* a section record may have been lost */
        state->decoded_section = nullptr;
}
