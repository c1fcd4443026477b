/* What a server answered, and what that says about a file. A zeroed reply is empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "origin/origin.h"
#include "origin/remote/server.h"

/* A growing run of bytes, always followed by a NUL once something was added. */
struct bytes {
    char *data;
    size_t size, room;
};

void bytes_add(struct bytes *bytes, const void *more, size_t size);
void bytes_clear(struct bytes *bytes);
#define auto_bytes __attribute__((cleanup(bytes_clear)))

struct reply {
    long status;
    struct bytes headers; /* for each: the name in lower case, a NUL, the value, a NUL */
    struct bytes body;
    enum server server; /* that gave it, or redirected to whoever did */
    char code[64];      /* of an XML error body: "NoSuchKey" */
};

void reply_clear(struct reply *reply);
#define auto_reply __attribute__((cleanup(reply_clear)))

/* Takes one line of the head. A status line starts the reply anew. */
void reply_add_line(struct reply *reply, const char *line, size_t size);
/* A header's value, or NULL. `name` is in lower case. */
const char *reply_header(const struct reply *reply, const char *name);
/* The name after `name` (NULL: the first), or NULL. Its value follows its NUL. */
const char *reply_next_header(const struct reply *reply, const char *name);

/* Sets `code` from an S3 error body, and returns whether there is one. */
bool reply_read_code(struct reply *reply);
/* The errno for a status that is not a success. */
int reply_error(const struct reply *reply);

/* A file of `size` bytes, with the reply's validators. */
struct origin_stat reply_stat(const struct reply *reply, uint64_t size);

/* Reads digits only, up to 2^62, and returns what follows them; NULL if there are none. */
const char *web_number(const char *text, uint64_t *number);
/* An HTTP date in nanoseconds; 0 for NULL or a bad one. */
int64_t web_time(const char *date);
/* The same, but ORIGIN_NO_TIME for none. */
int64_t web_file_time(const char *date);
/* An ETag as a version's stamp, whether or not it is weak or quoted; 0 for NULL or an empty one. */
uint64_t web_stamp(const char *etag);
/* An empty file or directory of this process's user, with the usual mode. */
struct origin_stat web_stat(uint32_t type);
