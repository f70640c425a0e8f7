/* cli/commands.h: the subcommands, and their shared argument parsing and output. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

enum {
    EXIT_OK = 0,
    EXIT_FAILED = 1,
    EXIT_USAGE = 2
};

constexpr size_t COMMAND_FLAGS_MAX = 2;
constexpr size_t COMMAND_OPTIONS_MAX = 14;

/* The arguments that a command accepts, besides --help. Names omit the leading "--". */
struct command_syntax {
    const char *flags[COMMAND_FLAGS_MAX];
    const char *options[COMMAND_OPTIONS_MAX]; /* each takes a value */
    size_t min_operands, max_operands;
    bool runs_program; /* the operands are "--" and another program's command line */
};

struct command_option {
    const char *name, *value; /* the value of a flag is "" */
};

/* Its strings are borrowed from argv. */
struct command_line {
    const char *command;
    struct command_option *options; /* in the order given, including repeats */
    char **operands;                /* terminated by nullptr */
    size_t option_count, operand_count;
    bool has_help;
};

/* argv[0] is the command's name. Parses all arguments even after an error, so that --help always
 * takes effect. Call once per process, and call command_line_deinit() even on failure. */
[[nodiscard]] bool command_line_parse(const struct command_syntax *syntax, int argc, char **argv,
                                      struct command_line *out, struct error *err);
void command_line_deinit(struct command_line *line);

/* Returns the last value of the option or flag `name`, or nullptr if it is absent. */
const char *command_line_get_option(const struct command_line *line, const char *name);

/* Each returns the exit status. */
int command_exec(const struct command_line *line);
int command_preload(const struct command_line *line);
int command_check(const struct command_line *line);
int command_reference(const struct command_line *line);
int command_status(const struct command_line *line);
int command_streams(const struct command_line *line);
int command_drain(const struct command_line *line);
int command_doctor(const struct command_line *line);
int command_capture(const struct command_line *line);

/* Parses `text`, which must be only decimal digits with a value of at most `max_value`. */
[[nodiscard]] bool parse_option_number(const char *text, uint32_t max_value, uint32_t *out);

/* Prints `cause` to stderr, and returns EXIT_USAGE. */
int report_usage_error(const struct command_line *line, const char *cause);

/* Writes and flushes `text` to stdout, and frees it. Returns the exit status. */
int write_output(struct buffer *text);
