/* config/option.h: the option table, and the declarations that are internal to config/. */
#pragma once
#include "config/config.h"

enum config_section_kind {
    SECTION_PROXY,
    SECTION_RDMA,
    SECTION_ROUTE,
    SECTION_SERVICE,
    SECTION_KIND_COUNT
};

enum option_type {
    OPTION_TEXT,       /* char *, of at most `max` bytes */
    OPTION_PATTERNS,   /* char * */
    OPTION_ENDPOINT,   /* struct endpoint */
    OPTION_ENDPOINTS,  /* struct config_endpoints */
    OPTION_FALLBACK,   /* struct config_fallback */
    OPTION_BACKENDS,   /* struct config_endpoints; the whole value may be one quoted path */
    OPTION_CHECK,      /* struct config_check */
    OPTION_RANGES,     /* struct config_ranges */
    OPTION_TRANSPORTS, /* struct transport_order */
    OPTION_NUMBER,     /* uint64_t, like the next three */
    OPTION_MODE,
    OPTION_BYTES,
    OPTION_TIME,
    OPTION_SWITCH, /* bool */
    OPTION_CHOICE  /* unsigned */
};

enum option_flag {
    OPTION_REQUIRED = 1,
    OPTION_AUTO = 2,    /* accepts "auto" */
    OPTION_RELOADS = 4, /* implied for every key of a route or service */
    OPTION_NO_UNIX = 8,
    OPTION_WEIGHTS = 16 /* an endpoint may be followed by "weight N" */
};

struct config_choice {
    const char *name;
    unsigned value;
};

struct config_option {
    const char *key;
    enum option_type type;
    unsigned offset;
    /* Text, so that it passes the same parser and range check as the operator's values. */
    const char *default_value;
    const char *help;
    uint64_t min, max;
    /* Ends with a nullptr name. A value with several names prints as the first. */
    const struct config_choice *choices;
    unsigned choice_name_offset; /* of a const char * for the name that was used; 0 for none */
    unsigned flags;
};

constexpr int SECTION_OPTIONS_MAX = 40;

struct config_section_type {
    const char *name;
    bool is_named;
    const struct config_option *options;
    size_t option_count;
    const char *help;
};

extern const struct config_section_type section_types[SECTION_KIND_COUNT];

/* The line numbers of a section and its keys; 0 for those that are not in the file. */
struct config_section {
    enum config_section_kind kind;
    size_t index; /* in config->routes or config->services */
    unsigned line;
    unsigned key_lines[SECTION_OPTIONS_MAX];
};

/* The outputs of ini_parser_run(). Starts zeroed. */
struct ini_status {
    unsigned error_line;      /* the current line, unless a failing callback sets another */
    size_t substituted_bytes; /* inserted by variables */
};

/* A configuration under construction. */
struct config_builder {
    struct config *config;
    struct buffer sections; /* of struct config_section; [proxy] and [rdma] are the first two */
    struct ini_status status;
};

/* options.c */
size_t config_get_section_count(const struct config *config, enum config_section_kind kind);
void *config_get_section_values(const struct config *config, enum config_section_kind kind,
                                size_t index);
/* Returns nullptr for [proxy] and [rdma]. */
const char *config_get_section_name(const struct config *config, enum config_section_kind kind,
                                    size_t index);

/* value.c. `values` is the section's struct. Parsing may modify `text`, which has no outer quotes;
 * `is_quoted` tells whether it had them. */
[[nodiscard]] bool value_parse(const struct config_option *option, char *text, bool is_quoted,
                               void *values, struct error *err);
/* Appends text that value_parse() accepts, or nothing if the value is unset. */
void value_print(const struct config_option *option, const void *values, struct buffer *out);
void value_print_range(const struct address_range *range, struct buffer *out);
void value_free(const struct config_option *option, void *values);
[[nodiscard]] bool value_validate_text(const char *text, size_t max_len, struct error *err);

/* units.c */
[[nodiscard]] bool units_parse(enum option_type type, const char *text, uint64_t *out,
                               struct error *err);
void units_print(enum option_type type, uint64_t value, struct buffer *out);

/* ini_parser.c */
constexpr char NO_BREAK_SPACE[] = "\xc2\xa0";

struct ini_entry {
    unsigned line;
    const char *key;
    char *value;           /* without comment or outer quotes, and with variables expanded */
    bool is_quoted;        /* one pair of quotes enclosed the whole value */
    bool is_partly_quoted; /* it starts with a quote that does not */
};

/* A callback sets `err` and returns false to stop the parser. */
struct ini_events {
    bool (*on_section)(void *user, unsigned line, const char *kind, const char *name,
                       struct error *err);
    bool (*on_entry)(void *user, const struct ini_entry *entry, struct error *err);
    /* Whether to expand the variables in the value of `key`, which is "" for a section's name. */
    bool (*should_expand)(void *user, const char *key);
};

[[nodiscard]] bool ini_parser_run(const void *text, size_t len, const struct ini_events *events,
                                  void *user, struct ini_status *status, struct error *err);
/* Returns the quote that closes one at the start of `text`, or nullptr. */
char *ini_find_closing_quote(char *text);
bool ini_name_needs_quotes(const char *name);

/* variables.c. Appends `text` and a NUL to `out` with all references replaced, and adds the length
 * of their values to *substituted_bytes, which is limited. */
[[nodiscard]] bool variables_expand(const char *text, size_t *substituted_bytes, struct buffer *out,
                                    struct error *err);
/* Appends a form that expands to `text`. With `replaces_quotes` that form needs no quotes, which
 * serves a value that contains both kinds. */
void variables_escape(const char *text, bool replaces_quotes, struct buffer *out);

/* validate.c. Sets builder->status.error_line on failure. */
[[nodiscard]] bool config_validate(struct config_builder *builder, struct error *err);
