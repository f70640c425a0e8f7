/* transport/shm.h: the transport between two processes on one host. Each maps the other's replay
 * log read-only, and they exchange descriptors of its bytes through shared queues. It is never
 * encrypted. */
#pragma once
#include "event/loop.h"
#include "transport/transport.h"

/* Copies `directory`, the shm_dir through which peers in other network namespaces connect; with
 * nullptr, only this namespace is reachable. Returns nullptr when out of memory. */
struct transport_driver *shm_driver_new(const char *directory);
