/* http/health_call.h: one call of grpc.health.v1.Health/Check. Use it on its session's thread. */
#pragma once
#include "http/session/session.h"

struct h2_health_call;

/* Runs once, inside a callback of the session. `failure_reason` is borrowed, and is nullptr if the
 * response is SERVING. */
typedef void h2_health_fn(void *user, const char *failure_reason);

/* Copies the strings. An empty `service` checks the whole server. Returns nullptr when out of
 * memory. */
struct h2_health_call *h2_health_call_new(struct h2_session *session, const char *authority,
                                          const char *service, h2_health_fn *on_result, void *user);

/* Call after its session has closed. Accepts nullptr. */
void h2_health_call_free(struct h2_health_call *call);
