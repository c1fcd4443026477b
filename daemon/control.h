/* The control socket: `control` in a live state directory. A message is one line that holds a JSON
 * object. The client sends {"request": NAME, ...}; the daemon may send {"progress": ...} messages,
 * then its reply, which has "error" if it refused. daemon/answers.c lists the requests. Paths
 * are escaped with text_json(). One thread at a time uses a connection.
 */
#pragma once

#include <jansson.h>
#include <stddef.h>
#include <stdint.h>

#include "util/log.h"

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

/* Makes a read give -EAGAIN after this long a silence, which may be FOREVER. */
void control_patience(int fd, int64_t patience);

/* Sends `request`, which it frees, and waits for the reply. `progress` may be NULL. */
int control_call(int fd, json_t *request, void (*progress)(const json_t *message), json_t **reply,
                 struct why *why);

/* One request on a connection of its own. */
int control_ask(const char *state, json_t *request, json_t **reply, struct why *why);

/* A message's text or path, unescaped, for the caller to free; NULL if it has none. */
char *message_text(const json_t *message, const char *key);
/* A message's number; 0 if it has none. */
int64_t message_number(const json_t *message, const char *key);
