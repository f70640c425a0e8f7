/* http/session/header_list.h: a header list with a summary of it, so that validation, routing and
 * reports need no further pass over its fields. */
#pragma once
#include "http/session/headers.h"

/* The field names that the proxy inspects. */
enum h2_field_name : uint8_t {
    H2_NAME_METHOD,
    H2_NAME_SCHEME,
    H2_NAME_AUTHORITY,
    H2_NAME_PATH,
    H2_NAME_STATUS,
    H2_NAME_OTHER_PSEUDO,
    H2_NAME_B3,     /* also x-b3-traceid */
    H2_NAME_BINARY, /* any name that ends in -bin */
    H2_NAME_CONNECTION_SPECIFIC,
    H2_NAME_CONTENT_LENGTH,
    H2_NAME_CONTENT_TYPE,
    H2_NAME_GRPC_STATUS,
    H2_NAME_GRPC_TIMEOUT,
    H2_NAME_HOST,
    H2_NAME_TE,
    H2_NAME_TRACEPARENT,
    H2_NAME_USER_AGENT,
    H2_NAME_OTHER,
    H2_NAME_COUNT
};

/* The pseudo-headers, in a mask that has the bit 1 << name for each name. */
constexpr uint32_t H2_PSEUDO_NAMES = (2U << H2_NAME_OTHER_PSEUDO) - 1;

enum h2_field_defect : uint8_t {
    H2_DEFECT_NONCONFORMING = 1, /* violates RFC 9113, section 8, but gRPC's libraries accept it */
    H2_DEFECT_INVALID_VALUE = 2, /* these two are not acceptable in any message */
    H2_DEFECT_INVALID_NAME = 4
};

/* Depends only on a field's name and value, so HPACK tables store it with the field. */
struct h2_field_class {
    enum h2_field_name name;
    uint8_t defects; /* a mask of enum h2_field_defect */
};

/* Borrows `bytes`. */
struct h2_header_list {
    struct cursor bytes;            /* encoded as in headers.h */
    size_t size;                    /* as RFC 9113 defines it, which is what limits apply to */
    uint32_t names, repeated_names; /* masks */
    uint8_t defects;
    struct {
        uint32_t offset, len;
    } values[H2_NAME_COUNT]; /* of the first field of each name in `names` */
};

enum h2_field_name h2_field_identify_name(const uint8_t *name, size_t len);

static inline void h2_header_list_init(struct h2_header_list *list)
{
    list->size = 0;
    list->names = list->repeated_names = 0;
    list->defects = 0;
}

/* Adds a field to the summary. The caller updates list->size and list->bytes. */
static inline void h2_header_list_add_field(struct h2_header_list *list,
                                            struct h2_field_class field_class, size_t value_offset,
                                            size_t value_len)
{
    uint32_t bit = 1U << field_class.name;
    list->defects |= field_class.defects;
    if ((bit & H2_PSEUDO_NAMES) != 0 && (list->names & ~H2_PSEUDO_NAMES) != 0)
        list->defects |= H2_DEFECT_NONCONFORMING;
    if ((list->names & bit) != 0) {
        list->repeated_names |= bit;
        return;
    }
    list->names |= bit;
    list->values[field_class.name].offset = (uint32_t)value_offset;
    list->values[field_class.name].len = (uint32_t)value_len;
}

/* Summarizes `bytes`, without validating names or values. Returns false if their encoding is
 * malformed; `list` then has the fields before the error. */
bool h2_header_list_parse(struct h2_header_list *list, struct cursor bytes);

static inline bool h2_header_list_has_name(const struct h2_header_list *list,
                                           enum h2_field_name name)
{
    return (list->names & 1U << name) != 0;
}

/* Returns the value of the first field called `name`, or an empty cursor. */
static inline struct cursor h2_header_list_get_value(const struct h2_header_list *list,
                                                     enum h2_field_name name)
{
    if (!h2_header_list_has_name(list, name))
        return cursor_from_bytes("", 0);
    return cursor_from_bytes(list->bytes.next + list->values[name].offset, list->values[name].len);
}

/* Returns the value of the field `name` if it has one to three digits, and otherwise -1. */
int h2_header_list_get_number(const struct h2_header_list *list, enum h2_field_name name);
