/* link/phase.c: a link's phase transitions, and the log prefix that reports them. */
#include "link/internal.h"

#include <stdarg.h>
#include <stdio.h>

void link_log(const struct link *link, enum log_level level, const char *format, ...)
{
    char text[2 * ERROR_TEXT_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    log_write(level, "link %s %s (%s): %s", link->is_initiator ? "to" : "from", link->peer->name,
              link->peer->address, text);
}

void link_enter_phase(struct link *link, enum link_phase phase)
{
    if (!link_is_closing(link))
        link->phase = phase;
    link->peer->is_disconnected = link->phase == LINK_PHASE_AWAITING_NEXT_PATH;
}

void link_close(struct link *link, const char *format, ...)
{
    if (link_is_closing(link))
        return;
    char cause[ERROR_TEXT_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    owned_string_set(&link->close_cause, cause);
    link_enter_phase(link, LINK_PHASE_CLOSING);
    link_schedule_flush(link);
}

const char *link_get_close_cause(const struct link *link)
{
    return link_is_closing(link) ? owned_string_get(&link->close_cause) : nullptr;
}

void link_suspend(struct link *link, const char *cause)
{
    link->suspend_cause = cause;
    if (cause != nullptr)
        link_log(link, LOG_LEVEL_WARNING, "accepts no new streams: %s", cause);
    link_schedule_path_selection(link);
}

bool link_is_usable(const struct link *link)
{
    return link->phase == LINK_PHASE_ACTIVE && !mux_get_state(link->mux)->draining &&
           link->suspend_cause == nullptr;
}
