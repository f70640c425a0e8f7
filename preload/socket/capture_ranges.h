/* preload/socket/capture_ranges.h: the ranges that decide whether connect() may go directly when no
 * proxy replies. They are listed in SIDELANE_CAPTURE, or learnt from the proxies' replies.
 * Lock-free and async-signal-safe; all functions preserve errno. */
#pragma once
#include "common/ring_abi.h"

/* Reads SIDELANE_CAPTURE and its files. Later calls do nothing. */
void capture_ranges_init(void);

/* Rereads the files of SIDELANE_CAPTURE, at most once per second. */
void capture_ranges_refresh(void);

/* Returns true if SIDELANE_CAPTURE lists a range that may not be dialled directly. */
bool capture_ranges_has_required(void);

/* Makes no system call. */
enum ring_capture_mode capture_ranges_get_mode(const struct ring_address *destination);

/* Returns the port at which a proxy last held a connect() to the range of `destination`, or 0. */
uint16_t capture_ranges_get_rendezvous_port(const struct ring_address *destination);

/* Records the range in `reply`, from the proxies whose control socket instances are the bits of
 * `instance_mask`. Only the instance that has captured a range can release it. */
void capture_ranges_learn(const struct ring_address *destination, const struct ring_reply *reply,
                          unsigned instance_mask);
