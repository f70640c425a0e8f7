/* config/print.c: prints a configuration as canonical ini, compares two by that form, and prints
 * the option table as docs/configuration.md. */
#include "config/option.h"

#include <string.h>

static bool value_needs_quotes(const struct config_option *option, const char *text)
{
    /* A single backend has any quotes that it needs; with ", " they could enclose a list. */
    if (option->type == OPTION_BACKENDS && strstr(text, ", ") == nullptr)
        return false;
    return strchr("\"' ;#", text[0]) != nullptr || text[strlen(text) - 1] == ' ' ||
           strstr(text, " ;") != nullptr || strstr(text, " #") != nullptr;
}

/* Appends `text` in a form that the parser reads back as `text`. */
static void print_escaped(const char *text, bool needs_quotes, struct buffer *out)
{
    const char *quote = !needs_quotes                   ? ""
                        : strchr(text, '"') == nullptr  ? "\""
                        : strchr(text, '\'') == nullptr ? "'"
                                                        : "";
    buffer_printf(out, "%s", quote);
    variables_escape(text, needs_quotes && quote[0] == '\0', out);
    buffer_printf(out, "%s", quote);
}

static void print_section(const struct config *config, enum config_section_kind kind, size_t index,
                          struct buffer *out)
{
    const struct config_section_type *type = &section_types[kind];
    const char *name = config_get_section_name(config, kind, index);
    buffer_printf(out, "%s[%s", kind != SECTION_PROXY ? "\n" : "", type->name);
    if (name != nullptr) {
        buffer_printf(out, " ");
        print_escaped(name, ini_name_needs_quotes(name), out);
    }
    buffer_printf(out, "]\n");

    for (size_t i = 0; i < type->option_count; i++) {
        const struct config_option *option = &type->options[i];
        struct buffer value = {};
        value_print(option, config_get_section_values(config, kind, index), &value);
        if (value.len > 0) {
            const char *text = buffer_get_string(&value);
            buffer_printf(out, "%s = ", option->key);
            print_escaped(text, value_needs_quotes(option, text), out);
            buffer_printf(out, "\n");
        }
        out->failed |= value.failed;
        buffer_free(&value);
    }
}

void config_print(const struct config *config, struct buffer *out)
{
    for (enum config_section_kind kind = 0; kind < SECTION_KIND_COUNT; kind++)
        for (size_t index = 0; index < config_get_section_count(config, kind); index++)
            print_section(config, kind, index, out);
}

void config_print_route_value(const struct config_route *route, const char *key, struct buffer *out)
{
    const struct config_section_type *type = &section_types[SECTION_ROUTE];
    for (size_t i = 0; i < type->option_count; i++)
        if (strcmp(type->options[i].key, key) == 0)
            value_print(&type->options[i], route, out);
}

static bool is_same_value(const struct config_option *option, const void *a, const void *b)
{
    struct buffer text_a = {};
    struct buffer text_b = {};
    value_print(option, a, &text_a);
    value_print(option, b, &text_b);
    bool is_same = strcmp(buffer_get_string(&text_a), buffer_get_string(&text_b)) == 0;
    buffer_free(&text_a);
    buffer_free(&text_b);
    return is_same;
}

bool config_can_reload(const struct config *current, const struct config *next, struct error *err)
{
    for (enum config_section_kind kind = SECTION_PROXY; kind <= SECTION_RDMA; kind++) {
        const struct config_section_type *type = &section_types[kind];
        for (const struct config_option *option = type->options;
             option < type->options + type->option_count; option++)
            if ((option->flags & OPTION_RELOADS) == 0 &&
                !is_same_value(option, config_get_section_values(current, kind, 0),
                               config_get_section_values(next, kind, 0)))
                return error_set(err, 0, "a change of '%s' in [%s] needs a restart", option->key,
                                 type->name);
    }
    return true;
}

static constexpr char REFERENCE_INTRODUCTION[] =
    "# Configuration\n\n"
    "This page is the output of `sidelane reference`. `sidelane check FILE` validates a file and\n"
    "prints it with every default filled in. There are commented examples in [conf/](../conf).\n\n"
    "## Syntax\n\n"
    "- A file is UTF-8, of at most 1 MiB and 4,096 sections. A BOM, CRLF and indentation are "
    "fine.\n"
    "- Keys and section kinds ignore letter case; the names of routes and services do not.\n"
    "- `;` or `#` starts a comment at the start of a line or after whitespace, but not within "
    "quotes.\n"
    "- An address is `host:port`, `[v6]:port`, `unix:PATH` or, for an abstract socket, "
    "`unix:@NAME`. Commas separate the items of a list.\n"
    "- An IPv4 address may have brackets too, so `[${POD_IP}]:8080` suits both families.\n"
    "- A `backend` path that contains a space or a comma needs quotes: `\"unix:/run/my "
    "app.sock\"`, or\n"
    "  `\"unix:/run/my app.sock\", db:5432` in a list.\n"
    "- Sizes take `K`, `M` or `G` (powers of 1,024), and times `us`, `ms`, `s`, `m` or `h`.\n"
    "- In a name pattern, a final `*` matches any suffix: `spiffe://prod/ns/shop/*`.\n"
    "- `${NAME}` in a value or a section's name is replaced by that environment variable.\n"
    "  `${NAME:-default}` gives the default if the variable is unset or empty. The result is\n"
    "  plain text: it cannot start a quote, a comment, a line or another `${...}`. `$${:-}{`\n"
    "  writes a literal `${`.\n"
    "- An unset variable with no default is an error.\n"
    "- Relative paths start from the working directory.\n"
    "- An unknown or repeated key, an empty or repeated section and a bad value are errors:\n"
    "  `FILE:LINE: cause`, and exit status 2.\n\n"
    "Keys of `[proxy]` and `[rdma]` need a restart, or a [replacement](rollout.md#upgrading), "
    "unless\n"
    "their description ends in \"Reloads\".\n";

static void print_allowed_values(const struct config_option *option, struct buffer *out)
{
    static const char *const kinds[] = {[OPTION_TEXT] = "text",
                                        [OPTION_PATTERNS] = "name patterns",
                                        [OPTION_ENDPOINT] = "address",
                                        [OPTION_ENDPOINTS] = "addresses",
                                        [OPTION_FALLBACK] = "address, `direct`",
                                        [OPTION_BACKENDS] = "addresses",
                                        [OPTION_CHECK] = "`tcp`, `http:/PATH`, `grpc[:SERVICE]`",
                                        [OPTION_RANGES] = "`IP[/bits]:port` list",
                                        [OPTION_TRANSPORTS] = "list",
                                        [OPTION_SWITCH] = "`on`, `off`"};
    if (option->type == OPTION_CHOICE) {
        for (const struct config_choice *choice = option->choices; choice->name != nullptr;
             choice++)
            buffer_printf(out, "%s`%s`", choice > option->choices ? ", " : "", choice->name);
    } else if (kinds[option->type] != nullptr) {
        buffer_printf(out, "%s", kinds[option->type]);
    } else {
        units_print(option->type, option->min, out);
        buffer_printf(out, " to ");
        units_print(option->type, option->max, out);
    }
    if ((option->flags & OPTION_AUTO) != 0)
        buffer_printf(out, ", `auto`");
}

static void print_option(const struct config_option *option, struct buffer *out)
{
    buffer_printf(out, "| `%s` | ", option->key);
    print_allowed_values(option, out);
    if (option->default_value != nullptr)
        buffer_printf(out, " | `%s` | ", option->default_value);
    else
        buffer_printf(out, " | %s| ", (option->flags & OPTION_REQUIRED) != 0 ? "required " : "");
    buffer_printf(out, "%s%s |\n", option->help,
                  (option->flags & OPTION_RELOADS) != 0 ? " Reloads." : "");
}

void config_print_reference(struct buffer *out)
{
    buffer_printf(out, "%s", REFERENCE_INTRODUCTION);
    for (enum config_section_kind kind = 0; kind < SECTION_KIND_COUNT; kind++) {
        const struct config_section_type *type = &section_types[kind];
        buffer_printf(out,
                      "\n## `[%s%s]`\n\n%s\n\n| key | values | default | meaning |\n"
                      "| --- | --- | --- | --- |\n",
                      type->name, type->is_named ? " NAME" : "", type->help);
        for (size_t i = 0; i < type->option_count; i++)
            print_option(&type->options[i], out);
    }
}

void config_print_capture_list(const struct config *config, struct buffer *out)
{
    for (size_t r = 0; r < config->route_count; r++) {
        const struct config_route *route = &config->routes[r];
        for (size_t i = 0; i < route->captures.count; i++) {
            buffer_printf(out, "%s", route->fallback.direct ? "?" : "");
            value_print_range(&route->captures.items[i], out);
            buffer_printf(out, "\n");
        }
    }
}
