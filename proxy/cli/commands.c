#include "cli/commands.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* getopt_long()'s results for a long option and for an operand. */
constexpr int LONG_OPTION_CODE = 0;
constexpr int OPERAND_CODE = 1;

static void fill_option_table(const struct command_syntax *syntax, struct option *table)
{
    for (size_t i = 0; i < COMMAND_FLAGS_MAX && syntax->flags[i] != nullptr; i++)
        *table++ = (struct option){.name = syntax->flags[i]};
    for (size_t i = 0; i < COMMAND_OPTIONS_MAX && syntax->options[i] != nullptr; i++)
        *table++ = (struct option){.name = syntax->options[i], .has_arg = required_argument};
    *table = (struct option){.name = "help"};
}

/* getopt_long() accepts any prefix of a name, so a typo such as `--e ID` would reset a stream. */
static bool is_abbreviated(const char *argument, const char *name)
{
    return strcspn(argument, "=") < strlen("--") + strlen(name);
}

static bool parse_options(const struct command_syntax *syntax, int argc, char **argv,
                          struct command_line *out, struct error *err)
{
    struct option table[COMMAND_FLAGS_MAX + COMMAND_OPTIONS_MAX + 2] = {};
    fill_option_table(syntax, table);

    /* "-" allows options after operands even under POSIXLY_CORRECT. "+" stops at an operand. */
    const char *short_options = syntax->runs_program ? "+:h" : "-:h";
    bool ok = true;
    for (int code, entry = 0, index = optind;
         (code = getopt_long(argc, argv, short_options, table, &entry)) != -1; index = optind) {
        const char *name = table[entry].name;
        bool is_option = code == LONG_OPTION_CODE && !is_abbreviated(argv[index], name);
        const char *problem = code == ':' ? "missing value for" : "invalid";
        if (code == OPERAND_CODE)
            out->operands[out->operand_count++] = optarg;
        else if (code == 'h' || (is_option && strcmp(name, "help") == 0))
            out->has_help = true;
        else if (is_option)
            out->options[out->option_count++] =
                (struct command_option){name, optarg != nullptr ? optarg : ""};
        else if (ok)
            ok = error_set(err, 0, "%s option '%s'", problem, argv[index]);
    }
    return ok;
}

bool command_line_parse(const struct command_syntax *syntax, int argc, char **argv,
                        struct command_line *out, struct error *err)
{
    *out = (struct command_line){.command = argv[0],
                                 .options = calloc((size_t)argc, sizeof *out->options),
                                 .operands = calloc((size_t)argc, sizeof *out->operands)};
    if (out->options == nullptr || out->operands == nullptr)
        return error_set(err, ENOMEM, "cannot parse the arguments");
    if (!parse_options(syntax, argc, argv, out, err))
        return false;
    for (int i = optind; i < argc; i++)
        out->operands[out->operand_count++] = argv[i];

    if (syntax->runs_program) {
        bool has_program = optind < argc && strcmp(argv[optind - 1], "--") == 0;
        return has_program || error_set(err, 0, "expected -- and a command");
    }
    if (out->operand_count < syntax->min_operands)
        return error_set(err, 0, "missing argument");
    if (out->operand_count > syntax->max_operands)
        return error_set(err, 0, "unexpected argument '%s'", out->operands[syntax->max_operands]);
    return true;
}

void command_line_deinit(struct command_line *line)
{
    free(line->options);
    free(line->operands);
}

const char *command_line_get_option(const struct command_line *line, const char *name)
{
    for (size_t i = line->option_count; i > 0; i--)
        if (strcmp(line->options[i - 1].name, name) == 0)
            return line->options[i - 1].value;
    return nullptr;
}

bool parse_option_number(const char *text, uint32_t max_value, uint32_t *out)
{
    char *end = nullptr;
    unsigned long long value = strtoull(text, &end, 10);
    *out = (uint32_t)value;
    return isdigit((uint8_t)text[0]) && *end == '\0' && value <= max_value;
}

int report_usage_error(const struct command_line *line, const char *cause)
{
    fprintf(stderr, "sidelane %s: %s; see sidelane %s --help\n", line->command, cause,
            line->command);
    return EXIT_USAGE;
}

int write_output(struct buffer *text)
{
    const char *string = buffer_get_string(text);
    bool written = !text->failed && fputs(string, stdout) != EOF && fflush(stdout) == 0;
    if (!written)
        perror("sidelane: cannot write the output");
    buffer_free(text);
    return written ? EXIT_OK : EXIT_FAILED;
}
