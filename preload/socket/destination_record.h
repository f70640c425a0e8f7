/* preload/socket/destination_record.h: stores the destination of a captured socket on the socket
 * itself, for a process that inherits it through exec or receives it. The record consists of
 * byte-range locks, below those of socket_holders.h. The functions preserve errno. */
#pragma once
#include "common/ring_abi.h"

/* Replaces any earlier record. A failure is ignored. */
void destination_record_write(int fd, const struct ring_address *destination);

void destination_record_remove(int fd);

/* Returns false if `fd` has no record. */
bool destination_record_read(int fd, struct ring_address *destination);
