/* cli/main.c: the table of subcommands, with their syntax and help, and the run command. */
#include "base/log.h"
#include "cli/commands.h"
#include "server/restart/service_manager.h"
#include "server/server.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

static int command_run(const struct command_line *line)
{
    struct error err;
    if (command_line_get_option(line, "detach") != nullptr &&
        !service_manager_detach_process(&err)) {
        fprintf(stderr, "sidelane: %s\n", err.text);
        return EXIT_FAILED;
    }
    struct server *server = server_new(line->operands[0], &err);
    if (server == nullptr) {
        fprintf(stderr, "%s\n", err.text);
        return EXIT_USAGE;
    }
    bool replace = command_line_get_option(line, "replace") != nullptr;
    bool served = server_run(server, replace, &err);
    if (!served)
        log_error("%s", err.text);
    server_free(server);
    log_sink_flush();
    return served ? EXIT_OK : EXIT_FAILED;
}

static const struct command {
    const char *name, *arguments, *summary, *details;
    struct command_syntax syntax;
    int (*run)(const struct command_line *line);
} commands[] = {
    {.name = "run",
     .arguments = "[--replace] [--detach] FILE",
     .summary = "run the proxy in the foreground",
     .details =
         "Logs to stderr. SIGHUP, or a change to FILE, reloads it. SIGTERM or SIGINT drains and\n"
         "then exits; a second SIGINT exits immediately. SIGUSR2 starts a replacement process.\n"
         "If SIDELANE_CAPTURE_FILE is set, keeps the captured ranges in that file for the "
         "library.\n"
         "  --replace  take over from the proxy that runs FILE, if any; its streams stay open\n"
         "  --detach   continue in a child process, and return once that has started or failed",
     .syntax = {.flags = {"replace", "detach"}, .min_operands = 1, .max_operands = 1},
     .run = command_run},
    {.name = "exec",
     .arguments = "[--config FILE] -- COMMAND...",
     .summary = "run a program with the library that bypasses its local sockets",
     .details =
         "Executes COMMAND with libsidelane-preload.so added to LD_PRELOAD. Its busy connections\n"
         "to and from a proxy then use rings, and captured addresses go to their route.\n"
         "Warns if the library cannot intercept COMMAND, such as a static or Go program.\n"
         "  --config FILE  the proxy's file: connections to its captured ranges fail while no\n"
         "                 proxy runs, and a COMMAND that cannot be captured is refused",
     .syntax = {.options = {"config"}, .runs_program = true},
     .run = command_exec},
    {.name = "preload",
     .arguments = "DIRECTORY",
     .summary = "copy the library into a directory that other containers share",
     .details =
         "With LD_PRELOAD='DIRECTORY/$PLATFORM/libsidelane-preload.so' ($PLATFORM is literal),\n"
         "each program loads the build for its C library. For glibc, DIRECTORY/ld.so.preload\n"
         "has the same effect when mounted in /etc.",
     .syntax = {.min_operands = 1, .max_operands = 1},
     .run = command_preload},
    {.name = "check",
     .arguments = "FILE",
     .summary = "validate a file, and print it with every default",
     .details = "Binds no address and resolves no name.",
     .syntax = {.min_operands = 1, .max_operands = 1},
     .run = command_check},
    {.name = "status",
     .arguments = "[--watch] [--json] [ADMIN]",
     .summary = "show the links and routes of a running proxy",
     .details = "ADMIN is its admin address, by default 127.0.0.1:9471.\n"
                "  --watch  refresh every second\n"
                "  --json   print the JSON of /status",
     .syntax = {.flags = {"watch", "json"}, .max_operands = 1},
     .run = command_status},
    {.name = "streams",
     .arguments = "[OPTIONS] [ADMIN]",
     .summary = "list the open streams of a running proxy, or reset one",
     .details =
         "Shows the oldest first, and what each waits for. ADMIN is by default 127.0.0.1:9471.\n"
         "  --id ID, --route NAME, --service NAME, --trace-id ID\n"
         "  --client, --peer, --backend ADDRESS  HOST:PORT, HOST or :PORT; or a peer's name\n"
         "  --method TEXT                        calls whose method contains TEXT\n"
         "  --waits-for PREFIX                   such as client, backend, link or backend_read\n"
         "  --min-age, --min-quiet TIME          open, or idle, for at least TIME: 30s, 5m\n"
         "  --limit N, --after NEXT              page size (default 100, maximum 1000); next page\n"
         "  --json                               print the JSON of /streams\n"
         "  --end ID                             reset that stream; allowed as for drain",
     .syntax = {.flags = {"json"},
                .options = {"id", "route", "service", "trace-id", "client", "peer", "backend",
                            "method", "waits-for", "min-age", "min-quiet", "limit", "after", "end"},
                .max_operands = 1},
     .run = command_streams},
    {.name = "drain",
     .arguments = "[--after SECONDS] [ADMIN]",
     .summary = "make a running proxy refuse new streams from peers",
     .details = "ADMIN is its admin address, by default 127.0.0.1:9471, and must be on loopback.\n"
                "Only root and the proxy's user may drain it.\n"
                "  --after SECONDS  wait that long first, so that peers can find another proxy",
     .syntax = {.options = {"after"}, .max_operands = 1},
     .run = command_drain},
    {.name = "doctor",
     .arguments = "[--json] [FILE]",
     .summary = "test whether RDMA works on this host, and suggest a fix if not",
     .details = "With FILE, it also checks the credentials, dials each peer, and measures each\n"
                "transport for a second. --json prints a report to attach to a bug.",
     .syntax = {.flags = {"json"}, .max_operands = 1},
     .run = command_doctor},
    {.name = "capture",
     .arguments = "install|remove|print FILE [--uid N] [--gid N]",
     .summary = "manage the nftables rules for captured addresses",
     .details = "Needs nft and CAP_NET_ADMIN. The proxy's own connections must not be captured:\n"
                "  --uid N  exempt the connections of this user (default 65532)\n"
                "  --gid N  exempt them only if they also have this group",
     .syntax = {.options = {"uid", "gid"}, .max_operands = 2},
     .run = command_capture},
    {.name = "reference",
     .arguments = "",
     .summary = "print every configuration key, as Markdown",
     .details = "",
     .run = command_reference},
};

static void print_usage(FILE *out)
{
    fprintf(out, "Usage: sidelane COMMAND [ARGUMENTS]\n\n"
                 "Carries unmodified TCP and gRPC services over RDMA, between paired proxies.\n\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-10s %s\n", commands[i].name, commands[i].summary);
    fprintf(out, "\nSee also: sidelane COMMAND --help, sidelane --version, man sidelane.\n"
                 "Exit status: 0 success, 1 run-time failure, 2 invalid usage or configuration.\n");
}

static int dispatch_command(const struct command *command, int argc, char **argv)
{
    /* An ignored signal would stay ignored in the executed program. */
    if (!command->syntax.runs_program)
        signal(SIGPIPE, SIG_IGN);

    struct command_line line;
    struct error err;
    bool parsed = command_line_parse(&command->syntax, argc, argv, &line, &err);
    int status = EXIT_OK;
    if (line.has_help)
        printf("Usage: sidelane %s %s\n\nTo %s.\n%s\n", command->name, command->arguments,
               command->summary, command->details);
    else
        status = parsed ? command->run(&line) : report_usage_error(&line, err.text);
    command_line_deinit(&line);
    return status;
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return dispatch_command(&commands[i], argc - 1, argv + 1);

    if (strcmp(name, "--version") == 0) {
        printf("sidelane %s\n", SIDELANE_VERSION);
        return EXIT_OK;
    }
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return EXIT_OK;
    }
    if (argc > 1)
        fprintf(stderr, "sidelane: unknown command '%s'\n\n", name);
    print_usage(stderr);
    return EXIT_USAGE;
}
