/* config/value.c: parses, prints and frees one value of each type. */
#include "config/option.h"

#include "base/string_util.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

constexpr char SEPARATORS[] = ", \t";
constexpr int WEIGHT_MAX = 1000;

static const struct config_choice switch_choices[] = {{"on", 1}, {"off", 0},  {"yes", 1},
                                                      {"no", 0}, {"true", 1}, {"false", 0},
                                                      {"1", 1},  {"0", 0},    {}};

static bool report_out_of_memory(struct error *err)
{
    return error_set(err, ENOMEM, "cannot store the value");
}

bool value_validate_text(const char *text, size_t max_len, struct error *err)
{
    if (strlen(text) > max_len)
        return error_set(err, 0, "it may have at most %zu bytes", max_len);
    while (*text != '\0') {
        size_t len = string_get_utf8_char_len(text);
        if (len == 0 || (uint8_t)*text < ' ' || *text == 0x7f)
            return error_set(err, 0, "it has a control character, or is not UTF-8");
        text += len;
    }
    return true;
}

static bool parse_text(const struct config_option *option, const char *text, char **out,
                       struct error *err)
{
    if ((option->flags & OPTION_AUTO) != 0 && strcasecmp(text, "auto") == 0)
        return true;
    if (!value_validate_text(text, option->max, err))
        return false;
    *out = strdup(text);
    return *out != nullptr || report_out_of_memory(err);
}

static bool parse_endpoint(const struct config_option *option, const char *text,
                           struct endpoint *out, struct error *err)
{
    if (!value_validate_text(text, ADDRESS_TEXT_SIZE, err) || !endpoint_parse(text, out, err))
        return false;
    if (out->kind == ENDPOINT_UNIX && (option->flags & OPTION_NO_UNIX) != 0)
        return error_set(err, 0, "peers connect over TCP, not over a Unix socket");
    return true;
}

static bool parse_fallback(const struct config_option *option, const char *text,
                           struct config_fallback *out, struct error *err)
{
    out->direct = strcasecmp(text, "direct") == 0;
    return out->direct || parse_endpoint(option, text, &out->endpoint, err);
}

/* `text` is the item after "weight", or nullptr. `weights` has an element for each endpoint so far,
 * which is 0 until its weight is parsed. */
static bool parse_weight(const char *text, struct buffer *weights, struct error *err)
{
    if (weights->len == 0)
        return error_set(err, 0, "a weight follows its address, as in a:7471 weight 9");
    uint32_t *last = (uint32_t *)(void *)(weights->data + weights->len) - 1;
    if (*last != 0)
        return error_set(err, 0, "an address has two weights");
    uint64_t weight = 0;
    if (text == nullptr || !units_parse(OPTION_NUMBER, text, &weight, err) || weight < 1 ||
        weight > WEIGHT_MAX)
        return error_set(err, 0, "a weight must be from 1 to %d", WEIGHT_MAX);
    *last = (uint32_t)weight;
    return true;
}

/* IP[/bits]:port, or [v6][/bits]:port with the bits on either side of the bracket. */
static bool parse_range(char *text, struct address_range *out, struct error *err)
{
    char *slash = strchr(text, '/');
    unsigned long bits = 0;
    if (slash != nullptr) {
        size_t digits = strspn(slash + 1, "0123456789");
        bits = digits > 0 ? strtoul(slash + 1, nullptr, 10) : UINT16_MAX;
        memmove(slash, slash + 1 + digits, strlen(slash + 1 + digits) + 1);
    }
    struct endpoint endpoint;
    if (!endpoint_parse(text, &endpoint, err))
        return false;
    bool has_address = endpoint_to_address(&endpoint, &out->base);
    if (!has_address || endpoint.kind != ENDPOINT_IP)
        return error_set(err, 0, "expected an IP address or range, such as 10.96.0.0/24:6379");
    unsigned max_bits = out->base.any.sa_family == AF_INET ? 32 : 128;
    out->prefix_bits = slash != nullptr ? (unsigned)bits : max_bits;
    if (bits > max_bits)
        return error_set(err, 0, "the prefix length must be from 0 to %u", max_bits);
    return true;
}

static bool parse_transport(const char *item, struct transport_order *out, struct error *err)
{
    for (enum transport_kind kind = 0; kind < TRANSPORT_KIND_COUNT; kind++) {
        if (strcasecmp(item, transport_kind_get_name(kind)) != 0)
            continue;
        for (size_t i = 0; i < out->count; i++)
            if (out->kinds[i] == kind)
                return error_set(err, 0, "'%s' is listed twice", item);
        out->kinds[out->count++] = kind;
        return true;
    }
    return error_set(err, 0, "expected a list of shm, rdma and tcp, or auto alone, not '%s'", item);
}

static bool parse_pattern(const char *item, struct buffer *out, struct error *err)
{
    const char *star = strchr(item, '*');
    if (star != nullptr && star[1] != '\0')
        return error_set(err, 0, "'%s' has a * before its end", item);
    if (item[0] == '\0' || strpbrk(item, "\"'#;, ") != nullptr)
        return error_set(err, 0, "'%s' is not a DNS name or URI", item);
    buffer_printf(out, "%s%s", out->len > 0 ? " " : "", item);
    return value_validate_text(item, 1023, err);
}

static bool parse_item(const struct config_option *option, char *item, void *value,
                       struct buffer *items, struct error *err)
{
    struct endpoint endpoint;
    struct address_range range;
    switch (option->type) {
    case OPTION_TRANSPORTS:
        return parse_transport(item, value, err);
    case OPTION_PATTERNS:
        return parse_pattern(item, items, err);
    case OPTION_ENDPOINTS:
    case OPTION_BACKENDS:
        if (!parse_endpoint(option, item, &endpoint, err))
            return error_set(err, 0, "'%.100s': %s", item, err->text);
        buffer_append(items, &endpoint, sizeof endpoint);
        return true;
    default:
        if (!parse_range(item, &range, err))
            return false;
        buffer_append(items, &range, sizeof range);
        return true;
    }
}

/* Like strtok_r(), but a quoted item may contain separators. Strips the quotes. */
static char *split_next_item(char **remaining)
{
    char *item = *remaining + strspn(*remaining, SEPARATORS);
    if (*item == '\0')
        return nullptr;
    char *closing = ini_find_closing_quote(item);
    bool is_quoted = closing != nullptr && strcspn(closing + 1, SEPARATORS) == 0;
    char *end = is_quoted ? closing : item + strcspn(item, SEPARATORS);
    *remaining = *end != '\0' ? end + 1 : end;
    *end = '\0';
    return is_quoted ? item + 1 : item;
}

/* Moves the memory of `items` and `weights` to `value`. */
static void store_list(enum option_type type, struct buffer *items, struct buffer *weights,
                       void *value)
{
    if (type == OPTION_PATTERNS) {
        *(const char **)value = buffer_get_string(items);
    } else if (type == OPTION_RANGES) {
        *(struct config_ranges *)value = (struct config_ranges){
            .items = (void *)items->data, .count = items->len / sizeof(struct address_range)};
    } else if (type != OPTION_TRANSPORTS) {
        struct config_endpoints *endpoints = value;
        *endpoints = (struct config_endpoints){.items = (void *)items->data,
                                               .count = items->len / sizeof(struct endpoint),
                                               .weights = (void *)weights->data};
        for (size_t i = 0; i < weights->len / sizeof(uint32_t); i++)
            endpoints->weights[i] = max(endpoints->weights[i], 1);
    }
}

static bool parse_list(const struct config_option *option, char *text, void *value,
                       struct error *err)
{
    struct buffer items = {};
    struct buffer weights = {};
    bool has_weights = (option->flags & OPTION_WEIGHTS) != 0;
    char *item = split_next_item(&text);
    if (item == nullptr)
        return error_set(err, 0, "the list is empty");
    bool ok = true;
    for (; ok && item != nullptr; item = split_next_item(&text)) {
        if (has_weights && strcasecmp(item, "weight") == 0) {
            ok = parse_weight(split_next_item(&text), &weights, err);
            continue;
        }
        ok = parse_item(option, item, value, &items, err);
        if (has_weights)
            buffer_append(&weights, &(uint32_t){}, sizeof(uint32_t));
    }
    if (ok && (items.failed || weights.failed))
        ok = report_out_of_memory(err);
    if (ok) {
        store_list(option->type, &items, &weights, value);
    } else {
        buffer_free(&items);
        buffer_free(&weights);
    }
    return ok;
}

/* Quotes may enclose either one path or a whole list, as in "unix:/a, unix:/b". */
static bool parse_backends(const struct config_option *option, char *text, bool is_quoted,
                           struct config_endpoints *out, struct error *err)
{
    struct endpoint path;
    bool is_path = parse_endpoint(option, text, &path, err) && path.kind == ENDPOINT_UNIX;
    bool is_list = !is_path || !is_quoted || strstr(text, ", ") != nullptr;
    if (is_list && parse_list(option, text, out, err))
        return true;
    if (is_path && !is_quoted)
        error_add_hint(err, "a path with a space or a comma needs quotes, as in \"unix:PATH\"");
    if (!is_path || !is_quoted)
        return false;
    if (strpbrk(path.host, SEPARATORS) != nullptr && strchr(path.host, '"') != nullptr &&
        strchr(path.host, '\'') != nullptr)
        return error_set(err, 0, "a path that needs quotes may not contain both kinds of them");
    out->items = malloc(sizeof path);
    if (out->items == nullptr)
        return report_out_of_memory(err);
    out->items[out->count++] = path;
    return true;
}

static const char *const check_names[] = {
    [CONFIG_CHECK_TCP] = "tcp", [CONFIG_CHECK_HTTP] = "http", [CONFIG_CHECK_GRPC] = "grpc"};

static bool is_valid_request_target(enum config_check_kind kind, const char *request_target)
{
    if (kind == CONFIG_CHECK_HTTP)
        return request_target != nullptr && request_target[0] == '/';
    return request_target == nullptr ? kind != CONFIG_CHECK_NONE
                                     : kind == CONFIG_CHECK_GRPC && request_target[0] != '\0';
}

static bool parse_check(char *text, struct config_check *out, struct error *err)
{
    char *request_target = strchr(text, ':');
    if (request_target != nullptr)
        *request_target++ = '\0';
    if (request_target != nullptr && strncmp(request_target, "//", 2) == 0)
        return error_set(err, 0,
                         "a URL is not accepted, since each backend is checked at its own "
                         "address; write tcp, http:/PATH or grpc[:SERVICE]");
    for (enum config_check_kind kind = CONFIG_CHECK_TCP; kind < COUNT_OF(check_names); kind++)
        if (strcasecmp(text, check_names[kind]) == 0)
            out->kind = kind;
    if (!is_valid_request_target(out->kind, request_target))
        return error_set(err, 0, "expected tcp, http:/PATH or grpc[:SERVICE]");
    if (request_target == nullptr)
        return true;
    if (!value_validate_text(request_target, out->kind == CONFIG_CHECK_HTTP ? 1024 : 255, err))
        return false;
    if (strchr(request_target, ' ') != nullptr)
        return error_set(err, 0, "'%.100s' contains a space; in a path, write %%20",
                         request_target);
    out->request_target = strdup(request_target);
    return out->request_target != nullptr || report_out_of_memory(err);
}

static bool parse_quantity(const struct config_option *option, const char *text, uint64_t *out,
                           struct error *err)
{
    if ((option->flags & OPTION_AUTO) != 0 && strcasecmp(text, "auto") == 0) {
        *out = CONFIG_AUTO;
        return true;
    }
    if (!units_parse(option->type, text, out, err))
        return false;
    if (*out >= option->min && *out <= option->max)
        return true;
    struct buffer range = {};
    units_print(option->type, option->min, &range);
    buffer_printf(&range, " to ");
    units_print(option->type, option->max, &range);
    error_set(err, 0, "'%s' is out of range: it must be from %s", text, buffer_get_string(&range));
    buffer_free(&range);
    return false;
}

static const struct config_choice *find_choice(const struct config_choice *choices,
                                               const char *text)
{
    for (const struct config_choice *choice = choices; choice->name != nullptr; choice++)
        if (strcasecmp(text, choice->name) == 0)
            return choice;
    return nullptr;
}

static bool parse_switch(const char *text, bool *out, struct error *err)
{
    const struct config_choice *choice = find_choice(switch_choices, text);
    if (choice == nullptr)
        return error_set(err, 0, "'%s' is neither on nor off", text);
    *out = choice->value;
    return true;
}

static bool parse_choice(const struct config_option *option, const char *text, char *values,
                         struct error *err)
{
    const struct config_choice *choices = option->choices;
    const struct config_choice *found = find_choice(choices, text);
    if (found != nullptr) {
        memcpy(values + option->offset, &found->value, sizeof found->value);
        if (option->choice_name_offset != 0)
            memcpy(values + option->choice_name_offset, &found->name, sizeof found->name);
        return true;
    }
    error_set(err, 0, "'%.100s' is not one of: %s", text, choices->name);
    for (const struct config_choice *choice = choices + 1; choice->name != nullptr; choice++)
        error_set(err, 0, "%s, %s", err->text, choice->name);
    return false;
}

bool value_parse(const struct config_option *option, char *text, bool is_quoted, void *values,
                 struct error *err)
{
    void *value = (char *)values + option->offset;
    char auto_transports[] = "shm, rdma, tcp";
    switch (option->type) {
    case OPTION_TEXT:
        return parse_text(option, text, value, err);
    case OPTION_ENDPOINT:
        return parse_endpoint(option, text, value, err);
    case OPTION_FALLBACK:
        return parse_fallback(option, text, value, err);
    case OPTION_BACKENDS:
        return parse_backends(option, text, is_quoted, value, err);
    case OPTION_CHECK:
        return parse_check(text, value, err);
    case OPTION_TRANSPORTS:
        return parse_list(option, strcasecmp(text, "auto") == 0 ? auto_transports : text, value,
                          err);
    case OPTION_PATTERNS:
    case OPTION_ENDPOINTS:
    case OPTION_RANGES:
        return parse_list(option, text, value, err);
    case OPTION_SWITCH:
        return parse_switch(text, value, err);
    case OPTION_CHOICE:
        return parse_choice(option, text, values, err);
    default:
        return parse_quantity(option, text, value, err);
    }
}

void value_print_range(const struct address_range *range, struct buffer *out)
{
    struct address_text address = address_format(&range->base);
    const char *port = strrchr(address.text, ':');
    buffer_printf(out, "%.*s/%u%s", (int)(port - address.text), address.text, range->prefix_bits,
                  port);
}

static void print_endpoint_item(const struct config_endpoints *endpoints, size_t index,
                                struct buffer *out)
{
    struct address_text address = endpoint_format(&endpoints->items[index]);
    const char *quote = strpbrk(address.text, SEPARATORS) == nullptr ? ""
                        : strchr(address.text, '"') == nullptr       ? "\""
                                                                     : "'";
    buffer_printf(out, "%s%s%s", quote, address.text, quote);
    if (endpoints->weights != nullptr && endpoints->weights[index] != 1)
        buffer_printf(out, " weight %u", endpoints->weights[index]);
}

static void print_fallback(const struct config_fallback *fallback, struct buffer *out)
{
    buffer_printf(out, "%s",
                  fallback->direct ? "direct" : endpoint_format(&fallback->endpoint).text);
}

static void print_text(const struct config_option *option, const char *text, struct buffer *out)
{
    if (text != nullptr || option->default_value != nullptr)
        buffer_printf(out, "%s", text != nullptr ? text : option->default_value);
}

static void print_list(const struct config_option *option, const void *value, struct buffer *out)
{
    const struct config_endpoints *endpoints = value;
    const struct config_ranges *ranges = value;
    const struct transport_order *transports = value;
    size_t count = option->type == OPTION_TRANSPORTS ? transports->count
                   : option->type == OPTION_RANGES   ? ranges->count
                                                     : endpoints->count;
    for (size_t i = 0; i < count; i++) {
        buffer_printf(out, "%s", i > 0 ? ", " : "");
        if (option->type == OPTION_TRANSPORTS)
            buffer_printf(out, "%s", transport_kind_get_name(transports->kinds[i]));
        else if (option->type == OPTION_RANGES)
            value_print_range(&ranges->items[i], out);
        else
            print_endpoint_item(endpoints, i, out);
    }
}

static void print_check(const struct config_check *check, struct buffer *out)
{
    if (check->kind != CONFIG_CHECK_NONE)
        buffer_printf(out, "%s", check_names[check->kind]);
    if (check->request_target != nullptr)
        buffer_printf(out, ":%s", check->request_target);
}

static void print_choice(const struct config_choice *choice, unsigned value, struct buffer *out)
{
    while (choice->value != value)
        choice++;
    buffer_printf(out, "%s", choice->name);
}

static void print_quantity(const struct config_option *option, uint64_t value, struct buffer *out)
{
    if (value == CONFIG_AUTO)
        buffer_printf(out, "auto");
    else if (value > 0 || option->default_value != nullptr)
        units_print(option->type, value, out);
}

void value_print(const struct config_option *option, const void *values, struct buffer *out)
{
    const void *value = (const char *)values + option->offset;
    switch (option->type) {
    case OPTION_TEXT:
    case OPTION_PATTERNS:
        print_text(option, *(char *const *)value, out);
        break;
    case OPTION_ENDPOINT:
        buffer_printf(out, "%s", endpoint_format(value).text);
        break;
    case OPTION_FALLBACK:
        print_fallback(value, out);
        break;
    case OPTION_ENDPOINTS:
    case OPTION_BACKENDS:
    case OPTION_RANGES:
    case OPTION_TRANSPORTS:
        print_list(option, value, out);
        break;
    case OPTION_CHECK:
        print_check(value, out);
        break;
    case OPTION_SWITCH:
        print_choice(switch_choices, *(const bool *)value, out);
        break;
    case OPTION_CHOICE:
        print_choice(option->choices, *(const unsigned *)value, out);
        break;
    default:
        print_quantity(option, *(const uint64_t *)value, out);
    }
}

void value_free(const struct config_option *option, void *values)
{
    void *value = (char *)values + option->offset;
    if (option->type == OPTION_TEXT || option->type == OPTION_PATTERNS) {
        free(*(char **)value);
    } else if (option->type == OPTION_CHECK) {
        free(((struct config_check *)value)->request_target);
    } else if (option->type == OPTION_RANGES) {
        free(((struct config_ranges *)value)->items);
    } else if (option->type == OPTION_ENDPOINTS || option->type == OPTION_BACKENDS) {
        free(((struct config_endpoints *)value)->items);
        free(((struct config_endpoints *)value)->weights);
    }
}
