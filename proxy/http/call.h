/* http/call.h: a call relays one HTTP/2 stream to one mux stream. With H2_ROLE_SERVER its HTTP/2
 * stream is a client's, and with H2_ROLE_CLIENT it goes to a backend. A call frees itself when both
 * streams have ended. Call only from its worker. */
#pragma once
#include "http/session/session.h"
#include "stream/account.h"

struct h2_call;

struct h2_call_events {
    /* Server role: the call failed in a proxy. Writes the error for the client to `headers`: a
     * complete response, or trailers if `response_started`. An empty list means RST_STREAM. */
    void (*on_failure)(struct h2_call *call, const struct mux_reset *reset, bool response_started,
                       struct buffer *headers);
    /* Client role: the request needs a session, initially or after REFUSED_STREAM. The owner must
     * call h2_call_send_request() or h2_call_fail(), now or later. */
    void (*on_unassigned)(struct h2_call *call);
    /* The call is about to be freed. May be nullptr. */
    void (*on_done)(struct h2_call *call);
};

/* Allocates `user_data_size` extra bytes for the owner. Returns nullptr if the call cannot be
 * admitted; `rejection` then has the reason, and has been counted. */
struct h2_call *h2_call_new(struct h2_context *context, enum h2_role role, struct account *account,
                            const struct h2_call_events *events, size_t user_data_size,
                            struct mux_reset *rejection);

void *h2_call_get_user_data(struct h2_call *call);
struct mux_stream *h2_call_get_stream(struct h2_call *call);
struct stream_info *h2_call_get_info(struct h2_call *call);

/* For use in on_done: returns the call's result for outlier ejection. */
enum outcome h2_call_get_outcome(const struct h2_call *call);

/* Server role: attaches `call` to the `request` from on_request. Returns false if request->failure
 * is set or memory is exhausted; `call` has then been failed. */
[[nodiscard]] bool h2_call_accept_request(struct h2_call *call, struct h2_session *session,
                                          const struct h2_request *request);

/* Client role: sets the original client's address, for reports. */
void h2_call_set_client(struct h2_call *call, const struct ip_port *client);

/* Client role, from on_unassigned on. */
struct h2_request_info h2_call_get_request_info(const struct h2_call *call);

/* Client role, while unassigned: returns false if `session` cannot accept the request. */
[[nodiscard]] bool h2_call_send_request(struct h2_call *call, struct h2_session *session);

/* Resets both streams. May free `call`. */
void h2_call_fail(struct h2_call *call, const struct mux_reset *reset);
