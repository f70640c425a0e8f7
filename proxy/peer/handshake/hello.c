#include "peer/handshake/hello.h"

#include "base/file.h"
#include "base/random.h"
#include "base/string_util.h"

#include <inttypes.h>
#include <sys/stat.h>

constexpr uint32_t MAGIC = 0x53444c4e; /* "SDLN" */

enum hello_field : uint8_t {
    FIELD_NAME = 1,
    FIELD_INCARNATION,
    FIELD_HOST,
    FIELD_LINK,
    FIELD_GENERATION,
    FIELD_WORKER,
    FIELD_TRANSPORTS,
    FIELD_ENCRYPT,
    FIELD_STATUS,
    FIELD_REFUSAL,
    FIELD_NETNS = 14
};

void peer_settings_init_ids(struct peer_settings *settings)
{
    random_fill_bytes(&settings->incarnation, sizeof settings->incarnation);

    /* Without /proc, `host` stays zero, and only an attempt to use shm shows if a peer is local. */
    struct buffer boot_id = {};
    struct error unused;
    settings->host = (struct peer_id){};
    if (file_read("/proc/sys/kernel/random/boot_id", KIB(1), &boot_id, &unused))
        for (size_t i = 0; i < boot_id.len; i++)
            settings->host.bytes[i % sizeof settings->host.bytes] ^= boot_id.data[i];

    struct stat netns;
    if (boot_id.len > 0 && stat("/proc/self/ns/net", &netns) == 0)
        settings->netns = netns.st_ino;
    else
        random_fill_bytes(&settings->netns, sizeof settings->netns);
    buffer_free(&boot_id);
}

bool hello_has_same_netns(const struct hello *hello, const struct peer_settings *settings)
{
    static const struct peer_id unknown_host;
    return peer_id_equal(&hello->host, &settings->host) &&
           !peer_id_equal(&hello->host, &unknown_host) &&
           (hello->netns == settings->netns || hello->netns == 0);
}

void hello_init(struct hello *hello, const struct peer_settings *settings)
{
    *hello = (struct hello){
        .version_min = HELLO_VERSION,
        .version_max = HELLO_VERSION,
        .features = settings->features,
        .incarnation = settings->incarnation,
        .host = settings->host,
        .netns = settings->netns,
        .transports = settings->transports,
        .encrypt = settings->encrypt,
    };
    string_copy(hello->name, sizeof hello->name, settings->name);
}

void hello_init_refusal(struct hello *hello, enum hello_status status, const char *cause)
{
    *hello = (struct hello){
        .version_min = HELLO_VERSION, .version_max = HELLO_VERSION, .status = status};
    string_copy(hello->refusal, sizeof hello->refusal, cause);
}

size_t hello_encode(const struct hello *hello, uint8_t out[HELLO_SIZE_MAX])
{
    uint8_t kinds[TRANSPORT_KIND_COUNT];
    for (size_t i = 0; i < hello->transports.count; i++)
        kinds[i] = (uint8_t)hello->transports.kinds[i];

    struct writer body =
        writer_from_buffer(out + HELLO_PREFIX_SIZE, HELLO_SIZE_MAX - HELLO_PREFIX_SIZE);
    writer_put_u16(&body, hello->version_min);
    writer_put_u16(&body, hello->version_max);
    writer_put_u64(&body, hello->features);
    writer_put_string_field(&body, FIELD_NAME, hello->name);
    writer_put_field(&body, FIELD_INCARNATION, &hello->incarnation, sizeof hello->incarnation);
    writer_put_field(&body, FIELD_HOST, &hello->host, sizeof hello->host);
    writer_put_field(&body, FIELD_LINK, &hello->link, sizeof hello->link);
    writer_put_uint_field(&body, FIELD_GENERATION, hello->generation, 4);
    writer_put_uint_field(&body, FIELD_WORKER, hello->worker, 4);
    writer_put_field(&body, FIELD_TRANSPORTS, kinds, hello->transports.count);
    writer_put_uint_field(&body, FIELD_ENCRYPT, hello->encrypt, 1);
    if (hello->netns != 0)
        writer_put_uint_field(&body, FIELD_NETNS, hello->netns, 8);
    if (hello->status != HELLO_ACCEPTED) {
        writer_put_uint_field(&body, FIELD_STATUS, hello->status, 1);
        writer_put_string_field(&body, FIELD_REFUSAL, hello->refusal);
    }

    struct writer prefix = writer_from_buffer(out, HELLO_PREFIX_SIZE);
    writer_put_u32(&prefix, MAGIC);
    writer_put_u16(&prefix, (uint16_t)body.len);
    return HELLO_PREFIX_SIZE + body.len;
}

size_t hello_parse_size(const uint8_t prefix[HELLO_PREFIX_SIZE])
{
    struct cursor in = cursor_from_bytes(prefix, HELLO_PREFIX_SIZE);
    uint32_t magic = cursor_read_u32(&in);
    size_t size = HELLO_PREFIX_SIZE + (size_t)cursor_read_u16(&in);
    return magic == MAGIC && size <= HELLO_SIZE_MAX ? size : 0;
}

/* Skips unknown kinds, which a later release may add. */
static void decode_transports(struct cursor *in, struct transport_order *out)
{
    while (in->remaining > 0) {
        uint8_t kind = cursor_read_u8(in);
        if (kind < TRANSPORT_KIND_COUNT && !transport_order_has(out, kind))
            out->kinds[out->count++] = kind;
    }
}

static void decode_field(uint8_t tag, struct cursor *value, struct hello *out)
{
    switch (tag) {
    case FIELD_NAME:
        cursor_read_string(value, out->name, sizeof out->name);
        break;
    case FIELD_INCARNATION:
        cursor_copy_bytes(value, &out->incarnation, sizeof out->incarnation);
        break;
    case FIELD_HOST:
        cursor_copy_bytes(value, &out->host, sizeof out->host);
        break;
    case FIELD_NETNS:
        out->netns = cursor_read_u64(value);
        break;
    case FIELD_LINK:
        cursor_copy_bytes(value, &out->link, sizeof out->link);
        break;
    case FIELD_GENERATION:
        out->generation = cursor_read_u32(value);
        break;
    case FIELD_WORKER:
        out->worker = cursor_read_u32(value);
        break;
    case FIELD_TRANSPORTS:
        decode_transports(value, &out->transports);
        break;
    case FIELD_ENCRYPT:
        out->encrypt = cursor_read_u8(value) != 0;
        break;
    case FIELD_STATUS: {
        uint8_t status = cursor_read_u8(value);
        out->status = status <= HELLO_UNKNOWN_LINK ? status : HELLO_REFUSED;
        break;
    }
    case FIELD_REFUSAL:
        cursor_read_string(value, out->refusal, sizeof out->refusal);
        break;
    default:
        break;
    }
}

bool hello_decode(struct cursor in, struct hello *out, struct error *err)
{
    *out = (struct hello){.encrypt = true};
    const uint8_t *prefix = cursor_read_bytes(&in, HELLO_PREFIX_SIZE);
    if (prefix == nullptr || hello_parse_size(prefix) != HELLO_PREFIX_SIZE + in.remaining)
        return error_set(err, 0, "the other end is not a sidelane proxy");

    out->version_min = cursor_read_u16(&in);
    out->version_max = cursor_read_u16(&in);
    out->features = cursor_read_u64(&in);
    if (!in.failed && (out->version_min > HELLO_VERSION || out->version_max < HELLO_VERSION))
        return error_set(err, 0, "no protocol version in common: %u to %u against %u",
                         out->version_min, out->version_max, HELLO_VERSION);

    uint8_t tag = 0;
    struct cursor value = {};
    while (!value.failed && cursor_read_field(&in, &tag, &value))
        decode_field(tag, &value, out);
    if (in.failed || value.failed)
        return error_set(err, 0, "the hello is malformed");
    return true;
}

bool hello_check_features(const struct hello *hello, struct error *err)
{
    if (hello->status != HELLO_ACCEPTED ||
        (hello->features & LINK_FEATURES_REQUIRED) == LINK_FEATURES_REQUIRED)
        return true;
    return error_set(err, 0,
                     "the hello has features 0x%" PRIx64 ", but 0x%" PRIx64
                     " are required; upgrade the peer from 0.1.0 to 0.2.0 first",
                     hello->features, LINK_FEATURES_REQUIRED);
}
