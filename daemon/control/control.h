/* How commands and daemons talk: the control socket, the outcomes that cross it, and advice for the
 * user. Sockets and messages are the caller's unless a call says that it frees one. There is no
 * lock.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "stage/stage.h"
#include "util/log.h"

/* The control socket: `control` in a live state directory. A message is one line that holds a JSON
 * object. The client sends {"request": NAME, ...}; the daemon may send {"progress": ...} messages,
 * then its reply, which has "error" if it refused. daemon/answers.c lists the requests. Paths
 * are escaped with text_json(). One thread at a time uses a connection.
 */

#define CONTROL_REQUEST_LIMIT ((size_t)64 * 1024)
#define CONTROL_REPLY_LIMIT ((size_t)1 << 30)

/* Reads one message, and nothing past it, from a stream socket. -EPIPE at the stream's end,
 * -EMSGSIZE past `limit` bytes, -EBADMSG for anything but an object. */
int control_read(int fd, size_t limit, json_t **message);
/* Frees `message`. */
int control_write(int fd, json_t *message);

/* Both return a socket. A state without a daemon gives -ECONNREFUSED. */
int control_listen(const char *state);
int control_connect(const char *state, struct why *why);
/* Gives -EAGAIN and does not wait where a daemon has long accepted nobody. */
int control_connect_now(const char *state);

/* The socket for the users of root's shared mount, to which those two lead whoever cannot reach the
 * state. `device` is the mount's. */
int control_listen_shared(const char *state, dev_t device);

/* Makes a read give -EAGAIN after this long a silence, which may be FOREVER. */
void control_set_timeout(int fd, int64_t timeout);

/* Sends `request`, which it frees, and waits for the reply. `progress` may be NULL. */
int control_call(int fd, json_t *request, void (*progress)(const json_t *message), json_t **reply,
                 struct why *why);

/* One request on a connection of its own. */
int control_ask(const char *state, json_t *request, json_t **reply, struct why *why);

/* A message's text or path, unescaped, for the caller to free; NULL if it has none. */
char *message_text(const json_t *message, const char *key);
/* A message's number; 0 if it has none. */
int64_t message_number(const json_t *message, const char *key);

/* Public sockets, which every user in the network namespace can reach, and anybody can imitate. */

int public_listen(const char *topic);
/* Connects to all that listen on `topic`, without waiting for any, and returns their number. The
 * sockets do not block. The caller closes them, and frees the array. */
size_t public_connect(const char *topic, int **sockets);

/* The outcome of a barrier: barrier_finish()'s object, with "host", "state" and "mountpoint". After
 * a daemon's last flush it also has "ended", "unflushed" if the state was kept, and "outlived" if a
 * process can still write to it by passthrough, with "writers" from writers_find(). If what is kept
 * lies in a rescue archive, and the state has gone, it has "archive" and "origin".
 */

bool outcome_ok(const json_t *outcome);
/* Whether everything has reached the origin, if not always under its own name. */
bool outcome_only_conflicts(const json_t *outcome);

/* Whether it gave up on an error that may pass. */
bool outcome_may_pass(const json_t *outcome);

/* Makes the outcome of a last flush that gave way to a rescue speak only of its conflicts. What is
 * `unflushed` is for that recovery to report. */
void outcome_hand_over(json_t *outcome, bool unflushed);
bool outcome_wants_rescue(const json_t *outcome);

/* A success. */
json_t *outcome_new(void);
/* Adds those conflicts of `other` that `outcome` does not have. */
void outcome_add_conflicts(json_t *outcome, const json_t *other);

/* Logs the failures, what is kept and where, and the way out; of many failures, only a few, and
 * last. Says nothing after a success. */
void outcome_report(const json_t *outcome);

#define MOST_NAMED 10 /* in one report */

/* {"entries", "bytes"} */
json_t *outcome_amount(struct stage_amount amount);

/* "3 changes (41 MiB)", for an object of that kind. */
struct why outcome_describe(const json_t *amount);

/* Writers by passthrough, whose writes reach a state whether or not it has a daemon. */

/* [{"path", "pid", "command"}]; the last two only where the process can be found. `identity` is the
 * state's. `device` is that of the stage's own mount, or 0 if it has had none. */
json_t *writers_find(struct stage *stage, const json_t *identity, dev_t device);
/* The same for a stage that is open for reading only. */
json_t *writers_inspect(struct stage *stage, const json_t *identity);

/* "out is still open for writing in process 12 (bash)" */
struct why writers_describe(const json_t *writer);
void writers_log(const json_t *writers, enum log_level level);

/* What to tell a person who may read it hours later, in a job's log, on another machine. */

/* This node's name. */
const char *advice_host(void);

/* `word` as a shell reads it back, for the caller to free. */
char *advice_quote(const char *word);

/* "on HOST, run: stagefs recover --state STATE" */
struct why advice_recover(const char *state);
/* "the next mount of ORIGIN goes on; or on any host, run: stagefs recover ORIGIN" */
struct why advice_deliver(const char *origin);
