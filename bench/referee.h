/* The referee: a program that decides the fate of each request to a meter, to try a workload on a
 * file server that fails or hangs.
 *
 * The meter connects to its SOCK_SEQPACKET socket and sends "KIND\0PATH\0", or "KIND\0FROM\0TO\0".
 * The request waits for one reply in decimal: 0 serves it, N fails it with errno N, and -N serves
 * it and then fails it. Without a listener or a reply it is served.
 */
#pragma once

/* Returns the reply. `socket_path` and `to` may be NULL. Safe from any thread. */
int referee_ask(const char *socket_path, const char *kind, const char *path, const char *to);
