/* ring/ring_rendezvous.h: keeps an application's connect() in progress until the proxy completes or
 * fails it, with no privilege and no reference to the application's socket. Thread-safe.
 *
 * The application's socket dials a loopback listener that drops every SYN. The proxy later connects
 * to that socket from the listener's address, which is a TCP simultaneous open. */
#pragma once
#include "net/address.h"

struct ring_rendezvous {
    int listener_fd; /* -1 if it is closed */
    struct address address;
};

/* Leaves `rendezvous` closed if the kernel lacks `family` or does not support the technique. */
void ring_rendezvous_open(struct ring_rendezvous *rendezvous, int family);
void ring_rendezvous_close(struct ring_rendezvous *rendezvous);

/* Returns true if `rendezvous` is open and would drop the SYN of the TCP socket `client_fd`. */
bool ring_rendezvous_can_hold(const struct ring_rendezvous *rendezvous, int client_fd);

/* For a socket that has dialled a rendezvous by itself, and so ignores every answer: ends that, and
 * stores the address. Returns false if it has dialled something else. */
bool ring_rendezvous_adopt(int client_fd, struct address *address);

/* Returns a socket for one of the next two functions, with the options of an accepted client, or -1
 * if FD_CLASS_STREAM has no descriptor. */
int ring_rendezvous_create_socket(const struct address *address);

/* Connects `fd` to the socket at `client`. Returns false if that has been closed. */
bool ring_rendezvous_accept(int fd, const struct address *client);

/* Fails the connect() of the socket at `client` with ECONNRESET, and closes `fd`. That socket never
 * becomes established, by which the library recognizes the refusal. With `is_unreachable`, the
 * library reports EHOSTUNREACH. */
void ring_rendezvous_refuse(int fd, const struct address *client, bool is_unreachable);
