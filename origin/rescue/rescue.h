/* Rescue archives: files in the origin's top that hold a job's unflushed changes. Each user has a
 * private directory for them, RESCUE_PREFIX and the uid, which exists only while it holds some.
 *
 * An archive is a stream of bytes that only grows. What the bytes mean is the caller's affair. One
 * process at a time holds an archive, and only it extends the stream.
 *
 * Objects are the caller's, and there is no lock: one thread at a time uses each. Calls block on
 * the origin, and return a negative errno with a text that names the file.
 */
#pragma once

#include "origin/origin.h"

#define RESCUE_FORMAT 1
#define RESCUE_PREFIX ".stagefs-rescue-"

struct rescue_dir;
struct rescue_archive;

/* The directory of `uid` in the origin at `path`, which need not exist. Open it before a mount can
 * cover the origin. `traffic` is borrowed, and may be NULL. NULL if `path` is no directory. */
struct rescue_dir *rescue_dir_open(const char *path, uid_t uid, struct traffic *traffic);
void rescue_dir_close(struct rescue_dir *dir);
/* From now on its requests go through this. */
void rescue_dir_set_traffic(struct rescue_dir *dir, struct traffic *traffic);

static inline void cleanup_rescue_dir(struct rescue_dir **dir)
{
    rescue_dir_close(*dir);
}
#define auto_rescue_dir __attribute__((cleanup(cleanup_rescue_dir)))

/* An archive's path, for the caller to free. */
char *rescue_path(const struct rescue_dir *dir, const char *name);

/* The archives' names, oldest first, for the caller to release. Where there are none, it takes one
 * request. -EPERM for a directory that somebody else has made, or may write in. With `tidy`, it
 * removes what a kill has left that holds nothing. */
int rescue_list(struct rescue_dir *dir, bool tidy, json_t **names, struct why *why);

/* Whether an archive could be made now. */
int rescue_probe(struct rescue_dir *dir, struct why *why);

/* {"archive", "format", "host", "age", "entries", "bytes", "size", "delivering"}, from its header
 * alone. Do not call it in a process that holds the archive. */
int rescue_describe(struct rescue_dir *dir, const char *name, json_t **description,
                    struct why *why);

/* Begins and holds an archive that nobody finds until it is published. */
int rescue_create(struct rescue_dir *dir, struct rescue_archive **archive, struct why *why);
/* After a commit. It may be repeated, by any process and at any later time. */
int rescue_publish(struct rescue_dir *dir, const char *name, struct why *why);
/* Removes and frees one that was not published. */
void rescue_abandon(struct rescue_archive *archive);

/* Waits until nobody else holds the archive, and holds it until this process ends. -EALREADY if it
 * has been delivered, -EBUSY at the deadline, -EPERM if it is not the user's alone, and -EUCLEAN if
 * it is damaged. */
int rescue_take(struct rescue_dir *dir, const char *name, int64_t deadline,
                struct rescue_archive **archive, struct why *why);
/* The same for one who knows that the process that made it has ended. */
int rescue_take_back(struct rescue_dir *dir, const char *name, int64_t deadline,
                     struct rescue_archive **archive, struct why *why);
/* Opens it as it is now, only to be read, and changes nothing at the origin. Reads go on through
 * damage as far as they can, and may then give wrong bytes. */
int rescue_peek(struct rescue_dir *dir, const char *name, struct rescue_archive **archive,
                struct why *why);
/* Whether they have. Never for an archive that was taken, whose reads fail instead. */
bool rescue_met_damage(const struct rescue_archive *archive);
void rescue_close(struct rescue_archive *archive);
/* For a holder that has no step under way, and begins no more: nobody need wait for its silence. */
int rescue_release(struct rescue_archive *archive, struct why *why);
/* Its changes have been delivered: removes and frees it. */
int rescue_finish(struct rescue_archive *archive, struct why *why);

const char *rescue_name(const struct rescue_archive *archive);

/* The next `size` bytes of the stream, all checked. Returns 1 if it had ended before them. */
int rescue_read(struct rescue_archive *archive, void *bytes, size_t size, struct why *why);
int rescue_write(struct rescue_archive *archive, const void *bytes, size_t size, struct why *why);
/* Makes all that was written durable, or none of it, and notes how much is left to deliver. Call it
 * every RESCUE_BEAT, also with nothing written, to keep holding the archive. After a failure of
 * either call, the archive may only be rewound or abandoned. */
int rescue_commit(struct rescue_archive *archive, uint64_t entries, uint64_t bytes,
                  struct why *why);

/* Forgets what was written since the last commit, even after a failure. */
void rescue_rewind(struct rescue_archive *archive);

#define RESCUE_BEAT SECOND
