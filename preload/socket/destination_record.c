#include "socket/destination_record.h"

#include "base/lock.h"
#include "base/real.h"

/* The port and the IP address are split into parts: one for IPv4, and three for IPv6. Each is the
 * offset of a one-byte lock within the range for its index. */
constexpr size_t PART_BYTES = 6;
constexpr size_t PART_COUNT_MAX = 3;
constexpr off_t RECORD_START = (off_t)1 << 61;
constexpr off_t PART_RANGE = (off_t)1 << (8 * PART_BYTES + 1); /* adjacent locks would merge */

static struct flock get_range(short type, size_t first_index, size_t count)
{
    return (struct flock){.l_type = type,
                          .l_start = RECORD_START + (off_t)first_index * PART_RANGE,
                          .l_len = (off_t)count * PART_RANGE};
}

void destination_record_remove(int fd)
{
    SCOPED_CALL_GUARD;
    struct flock lock = get_range(F_UNLCK, 0, PART_COUNT_MAX);
    REAL(fcntl)(fd, F_OFD_SETLK, &lock);
}

void destination_record_write(int fd, const struct ring_address *destination)
{
    uint8_t bytes[PART_COUNT_MAX * PART_BYTES];
    memcpy(bytes, &destination->port, sizeof destination->port);
    memcpy(bytes + sizeof destination->port, destination->ip, sizeof destination->ip);
    SCOPED_CALL_GUARD;
    destination_record_remove(fd);
    for (size_t index = 0; index * PART_BYTES < sizeof destination->port + destination->ip_len;
         index++) {
        struct flock lock = get_range(F_RDLCK, index, 1);
        for (size_t i = 0; i < PART_BYTES; i++)
            lock.l_start += (off_t)bytes[index * PART_BYTES + i] << 8 * i;
        lock.l_len = 1;
        REAL(fcntl)(fd, F_OFD_SETLK, &lock);
    }
}

bool destination_record_read(int fd, struct ring_address *destination)
{
    uint8_t bytes[PART_COUNT_MAX * PART_BYTES] = {};
    SCOPED_CALL_GUARD;
    size_t count = 0;
    for (; count < PART_COUNT_MAX; count++) {
        struct flock lock = get_range(F_WRLCK, count, 1);
        if (REAL(fcntl)(fd, F_GETLK, &lock) != 0 || lock.l_type != F_RDLCK || lock.l_len != 1)
            break;
        for (size_t i = 0; i < PART_BYTES; i++)
            bytes[count * PART_BYTES + i] = (uint8_t)(lock.l_start >> 8 * i);
    }
    destination->ip_len = count == 1 ? 4 : 16;
    memcpy(&destination->port, bytes, sizeof destination->port);
    memcpy(destination->ip, bytes + sizeof destination->port, sizeof destination->ip);
    return count == 1 || count == PART_COUNT_MAX;
}
