/* Counts, paces and traces the requests that reach an origin. The origin owns its traffic; it has a
 * lock of its own. Every kind reports each real request (a system call, an HTTP request) here.
 */
#pragma once

#include <jansson.h>
#include <stdint.h>

/* clang-format off */
#define TRAFFIC_KINDS(X) \
    X(mkdir) X(rmdir) X(create) X(symlink) X(link) X(rename) X(unlink) X(setattr) \
    X(write) X(fsync) X(getattr) X(readlink) X(open) X(readdir) X(read) X(statfs)
/* clang-format on */

#define TRAFFIC_ENUM(name) TRAFFIC_##name,
enum traffic_kind {
    TRAFFIC_KINDS(TRAFFIC_ENUM) TRAFFIC_KIND_COUNT
};

struct traffic;

struct traffic *traffic_new(void);
void traffic_free(struct traffic *traffic);

/* Per second; 0 is unlimited. Takes effect at once, also for those who wait. */
void traffic_limit(struct traffic *traffic, uint64_t max_ops, uint64_t max_bandwidth);

/* Waits for the request's turn under --max-ops. Pass the result to traffic_end(), which keeps
 * errno. While both wait, fetches and flushes each get half of a limit. */
int64_t traffic_begin(struct traffic *traffic, enum traffic_kind kind);
void traffic_end(struct traffic *traffic, enum traffic_kind kind, int64_t began, const char *path);

/* Waits for the turn of `size` bytes under --max-bandwidth; `kind` is read or write. */
void traffic_bytes(struct traffic *traffic, enum traffic_kind kind, uint64_t size);

/* The most that one request should carry now, so that --max-bandwidth holds over short spans. */
#define TRAFFIC_PIECE_MAX (1U << 20)
size_t traffic_piece(struct traffic *traffic);

/* How many flushes the origin should get at once, from 1 to `most`: fewer while it answers more
 * slowly than it used to. */
unsigned traffic_width(struct traffic *traffic, unsigned most);

uint64_t traffic_total(struct traffic *traffic);
/* {"total", "changes", "bytes_read", "bytes_written", "by_kind": {"mkdir": N, ...},
 *  "max_ops", "max_bandwidth"} */
json_t *traffic_json(struct traffic *traffic);
