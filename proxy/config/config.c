/* config/config.c: builds a struct config from the sections and entries of an ini file. */
#include "config/option.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/string_util.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

constexpr unsigned SECTIONS_MAX = 4096;
constexpr size_t EDIT_DISTANCE_MAX_LEN = 40;

struct config_parser {
    struct config_builder builder;
    struct hash_node *nodes; /* SECTIONS_MAX of them, indexed like builder.sections */
    struct hash_table named_sections;
    size_t current; /* index in builder.sections; valid if in_section */
    bool in_section, has_keys;
    bool is_for_capture_list; /* skips all other values, the defaults and validation */
};

static bool is_same_letter(char typed, char known)
{
    return tolower((unsigned char)typed) == known;
}

/* The Damerau-Levenshtein distance, except that a prefix of `known` has distance 1. */
static size_t compute_edit_distance(const char *typed, const char *known)
{
    size_t rows = strnlen(typed, EDIT_DISTANCE_MAX_LEN);
    size_t columns = strnlen(known, EDIT_DISTANCE_MAX_LEN);
    size_t cost[EDIT_DISTANCE_MAX_LEN + 1][EDIT_DISTANCE_MAX_LEN + 1];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i > 0 && j > 0)
                best = min(min(cost[i - 1][j], cost[i][j - 1]) + 1,
                           cost[i - 1][j - 1] + !is_same_letter(typed[i - 1], known[j - 1]));
            if (i > 1 && j > 1 && is_same_letter(typed[i - 1], known[j - 2]) &&
                is_same_letter(typed[i - 2], known[j - 1]))
                best = min(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    bool is_prefix = rows >= 3 && rows < columns && cost[rows][rows] == 0;
    return is_prefix ? 1 : cost[rows][columns];
}

static struct config_section *get_section(const struct config_builder *builder, size_t index)
{
    return (struct config_section *)(void *)builder->sections.data + index;
}

static size_t count_sections(const struct config_builder *builder)
{
    return builder->sections.len / sizeof(struct config_section);
}

static bool add_section(struct config_builder *builder, enum config_section_kind kind, size_t index,
                        struct error *err)
{
    buffer_append(&builder->sections, &(struct config_section){kind, .index = index},
                  sizeof(struct config_section));
    return !builder->sections.failed || error_set(err, ENOMEM, "cannot store the section");
}

static bool add_named_section(struct config_builder *builder, enum config_section_kind kind,
                              const char *name, struct error *err)
{
    struct config *config = builder->config;
    size_t count = config_get_section_count(config, kind);
    size_t size = kind == SECTION_ROUTE ? sizeof *config->routes : sizeof *config->services;
    void *old = kind == SECTION_ROUTE ? (void *)config->routes : (void *)config->services;
    char *copy = strdup(name);
    bool is_full = (count & (count - 1)) == 0; /* the capacity is the next power of two */
    void *grown = copy != nullptr && is_full ? reallocarray(old, max(2 * count, 1), size) : old;
    if (copy == nullptr || grown == nullptr) {
        free(copy);
        return error_set(err, ENOMEM, "cannot store the section");
    }
    if (kind == SECTION_ROUTE) {
        config->routes = grown;
        config->routes[config->route_count++] = (struct config_route){.name = copy};
    } else {
        config->services = grown;
        config->services[config->service_count++] = (struct config_service){.name = copy};
    }
    return add_section(builder, kind, count, err);
}

static bool close_section(struct config_parser *parser, struct error *err)
{
    if (!parser->in_section || parser->has_keys)
        return true;
    const struct config_section *section = get_section(&parser->builder, parser->current);
    const char *name =
        config_get_section_name(parser->builder.config, section->kind, section->index);
    parser->builder.status.error_line = section->line;
    return error_set(err, 0, "the section [%s%s%s] is empty", section_types[section->kind].name,
                     name != nullptr ? " " : "", name != nullptr ? name : "");
}

static bool find_section_kind(const char *kind_name, enum config_section_kind *out,
                              struct error *err)
{
    *out = 0;
    for (enum config_section_kind kind = 0; kind < SECTION_KIND_COUNT; kind++)
        if (compute_edit_distance(kind_name, section_types[kind].name) <
            compute_edit_distance(kind_name, section_types[*out].name))
            *out = kind;
    const struct config_section_type *nearest = &section_types[*out];
    if (strcasecmp(kind_name, nearest->name) == 0)
        return true;
    return error_set(err, 0, "unknown section '%.60s'; did you mean [%s%s]?", kind_name,
                     nearest->name, nearest->is_named ? " NAME" : "");
}

static uint64_t hash_section_name(enum config_section_kind kind, const char *name)
{
    return hash_string(hash_number(HASH_SEED, kind), name);
}

/* Returns the line of an earlier section with this `kind` and `name`, or 0. */
static unsigned find_section_line(const struct config_parser *parser, enum config_section_kind kind,
                                  const char *name)
{
    const struct config_builder *builder = &parser->builder;
    if (!section_types[kind].is_named)
        return get_section(builder, kind)->line;
    hash_for_each (node, &parser->named_sections, hash_section_name(kind, name)) {
        const struct config_section *other = get_section(builder, (size_t)(node - parser->nodes));
        if (other->kind == kind &&
            strcmp(config_get_section_name(builder->config, kind, other->index), name) == 0)
            return other->line;
    }
    return 0;
}

static bool on_section(void *user, unsigned line, const char *kind_name, const char *name,
                       struct error *err)
{
    struct config_parser *parser = user;
    struct config_builder *builder = &parser->builder;
    enum config_section_kind kind = 0;
    if (!close_section(parser, err) || !find_section_kind(kind_name, &kind, err))
        return false;
    const struct config_section_type *type = &section_types[kind];
    if (type->is_named != (name[0] != '\0'))
        return error_set(err, 0,
                         type->is_named ? "the name is missing: [%s NAME]" : "[%s] takes no name",
                         type->name);
    if (!value_validate_text(name, 255, err))
        return error_set(err, 0, "the section's name: %s", err->text);
    if (count_sections(builder) == SECTIONS_MAX)
        return error_set(err, 0, "a file may have at most %u sections", SECTIONS_MAX);

    unsigned first_line = find_section_line(parser, kind, name);
    if (first_line != 0)
        return error_set(err, 0, "the section [%s%s%s] is repeated; the first is on line %u",
                         type->name, type->is_named ? " " : "", name, first_line);
    if (type->is_named) {
        if (!add_named_section(builder, kind, name, err))
            return false;
        hash_table_insert(&parser->named_sections, &parser->nodes[count_sections(builder) - 1],
                          hash_section_name(kind, name));
    }
    parser->current = type->is_named ? count_sections(builder) - 1 : kind;
    parser->in_section = true;
    parser->has_keys = false;
    get_section(builder, parser->current)->line = line;
    return true;
}

static const struct config_option *find_nearest_option(const struct config_section_type *type,
                                                       const char *key)
{
    const struct config_option *nearest = type->options;
    for (const struct config_option *option = nearest; option < type->options + type->option_count;
         option++)
        if (compute_edit_distance(key, option->key) < compute_edit_distance(key, nearest->key))
            nearest = option;
    return nearest;
}

static const struct config_option *find_option(const struct config_section_type *type,
                                               const char *key)
{
    for (size_t i = 0; i < type->option_count; i++)
        if (strcasecmp(key, type->options[i].key) == 0)
            return &type->options[i];
    return nullptr;
}

static bool report_unknown_key(const struct config_section_type *type, const char *key,
                               struct error *err)
{
    const struct config_section_type *owner = section_types;
    while (owner < section_types + SECTION_KIND_COUNT && find_option(owner, key) == nullptr)
        owner++;
    bool has_owner = owner < section_types + SECTION_KIND_COUNT;
    error_set(err, 0, "unknown key '%s' in [%s]", key, type->name);
    if (has_owner)
        error_add_hint(err, "[%s] has such a key", owner->name);
    if (strchr(key, '.') != nullptr)
        error_add_hint(err, "a list must stay on one line, however long");
    else
        error_add_hint(err, has_owner ? "the nearest here is '%s'" : "did you mean '%s'?",
                       find_nearest_option(type, key)->key);
    return false;
}

static bool is_value_needed(void *user, const char *key)
{
    const struct config_parser *parser = user;
    return !parser->is_for_capture_list || strcasecmp(key, "capture") == 0 ||
           strcasecmp(key, "fallback") == 0;
}

static bool on_entry(void *user, const struct ini_entry *entry, struct error *err)
{
    struct config_parser *parser = user;
    const char *key = entry->key;
    if (!parser->in_section)
        return error_set(err, 0, "'%s' comes before any section, such as [proxy]", key);
    struct config_section *section = get_section(&parser->builder, parser->current);
    const struct config_section_type *type = &section_types[section->kind];
    const struct config_option *option = find_option(type, key);
    if (option == nullptr)
        return report_unknown_key(type, key, err);

    unsigned *key_line = &section->key_lines[option - type->options];
    if (*key_line != 0)
        return error_set(err, 0, "the key '%s' is repeated; the first is on line %u", option->key,
                         *key_line);
    *key_line = entry->line;
    parser->has_keys = true;
    if (!is_value_needed(parser, key))
        return true;
    if (entry->value[0] == '\0')
        return error_set(err, 0, "%s: the value is missing", option->key);
    if (entry->is_partly_quoted && option->type == OPTION_TEXT)
        return error_set(err, 0, "%s: the quotes do not enclose the whole value", option->key);
    void *values = config_get_section_values(parser->builder.config, section->kind, section->index);
    if (!value_parse(option, entry->value, entry->is_quoted, values, err))
        return error_set(err, 0, "%s: %s", option->key, err->text);
    return true;
}

static bool apply_section_defaults(struct config_builder *builder,
                                   const struct config_section *section, struct error *err)
{
    const struct config_section_type *type = &section_types[section->kind];
    void *values = config_get_section_values(builder->config, section->kind, section->index);
    builder->status.error_line = section->line;
    for (size_t i = 0; i < type->option_count; i++) {
        const struct config_option *option = &type->options[i];
        char text[16];
        if (section->key_lines[i] != 0)
            continue;
        if ((option->flags & OPTION_REQUIRED) != 0)
            return error_set(
                err, 0, "[%s %s] needs the key '%s'", type->name,
                config_get_section_name(builder->config, section->kind, section->index),
                option->key);
        if (option->default_value == nullptr)
            continue;
        string_copy(text, sizeof text, option->default_value);
        if (!value_parse(option, text, false, values, err))
            return false;
    }
    return true;
}

static bool set_default_name(char **name, const char *default_name)
{
    if (*name == nullptr)
        *name = strdup(default_name);
    return *name != nullptr;
}

static bool apply_defaults(struct config_builder *builder, struct error *err)
{
    struct config *config = builder->config;
    for (size_t i = 0; i < count_sections(builder); i++)
        if (!apply_section_defaults(builder, get_section(builder, i), err))
            return false;

    char host[256] = "";
    if (gethostname(host, sizeof host - 1) != 0)
        host[0] = '\0';
    if (!set_default_name(&config->proxy.name, host[0] != '\0' ? host : "sidelane"))
        return error_set(err, ENOMEM, "cannot store a name");
    for (size_t i = 0; i < config->route_count; i++)
        if (!set_default_name(&config->routes[i].service, config->routes[i].name))
            return error_set(err, ENOMEM, "cannot store a name");
    return true;
}

static bool parse_file(struct config_parser *parser, const void *text, size_t len,
                       struct error *err)
{
    static const struct ini_events events = {
        .on_section = on_section, .on_entry = on_entry, .should_expand = is_value_needed};
    struct config_builder *builder = &parser->builder;
    if (builder->config == nullptr || parser->nodes == nullptr)
        return error_set(err, ENOMEM, "cannot read the file");
    if (len > CONFIG_MAX_BYTES)
        return error_set(err, 0, "the file is larger than the limit of 1 MiB");
    if (!add_section(builder, SECTION_PROXY, 0, err) ||
        !add_section(builder, SECTION_RDMA, 0, err) ||
        !ini_parser_run(text, len, &events, parser, &builder->status, err))
        return false;
    builder->status.error_line = 0;
    builder->config->uses_variables = builder->status.substituted_bytes > 0;
    if (!parser->in_section)
        return error_set(err, 0, "the file is empty: it needs a [route NAME] or a [service NAME]");
    return close_section(parser, err) &&
           (parser->is_for_capture_list ||
            (apply_defaults(builder, err) && config_validate(builder, err)));
}

/* Also escapes the message, which quotes the file and may be shown on a terminal. */
static void add_error_location(const char *path, unsigned line, struct error *err)
{
    struct buffer cause = {};
    string_append_printable(&cause, err->text);
    error_set(err, 0, "%s:%u: %s", path, line != 0 ? line : 1, buffer_get_string(&cause));
    buffer_free(&cause);
}

static struct config *build_config(const char *path, const void *text, size_t len,
                                   bool is_for_capture_list, struct error *err)
{
    struct config_parser parser = {.builder.config = calloc(1, sizeof(struct config)),
                                   .nodes = calloc(SECTIONS_MAX, sizeof *parser.nodes),
                                   .is_for_capture_list = is_for_capture_list};
    bool ok = parse_file(&parser, text, len, err);
    buffer_free(&parser.builder.sections);
    hash_table_clear(&parser.named_sections);
    free(parser.nodes);
    if (ok)
        return parser.builder.config;
    add_error_location(path, parser.builder.status.error_line, err);
    config_free(parser.builder.config);
    return nullptr;
}

struct config *config_parse(const char *path, const void *text, size_t len, struct error *err)
{
    return build_config(path, text, len, false, err);
}

bool config_read_file(const char *path, struct buffer *text, struct error *err)
{
    if (file_read(path, CONFIG_MAX_BYTES, text, err))
        return true;
    if (err->code == EFBIG)
        error_set(err, 0, "the file is larger than the limit of 1 MiB");
    else
        error_set(err, err->code, "cannot read the file");
    return error_set(err, 0, "%s: %s", path, err->text);
}

static struct config *load_config(const char *path, bool is_for_capture_list, struct error *err)
{
    struct buffer text = {};
    struct config *config = config_read_file(path, &text, err)
                                ? build_config(path, text.data, text.len, is_for_capture_list, err)
                                : nullptr;
    buffer_free(&text);
    return config;
}

struct config *config_load(const char *path, struct error *err)
{
    return load_config(path, false, err);
}

bool config_read_capture_list(const char *path, struct buffer *out, struct error *err)
{
    struct config *config = load_config(path, true, err);
    if (config == nullptr)
        return false;
    config_print_capture_list(config, out);
    config_free(config);
    return true;
}

void config_free(struct config *config)
{
    if (config == nullptr)
        return;
    for (enum config_section_kind kind = 0; kind < SECTION_KIND_COUNT; kind++) {
        for (size_t index = 0; index < config_get_section_count(config, kind); index++) {
            for (size_t i = 0; i < section_types[kind].option_count; i++)
                value_free(&section_types[kind].options[i],
                           config_get_section_values(config, kind, index));
            free((char *)config_get_section_name(config, kind, index));
        }
    }
    free(config->routes);
    free(config->services);
    free(config);
}
