/* An archive's file: a header, then frames. The header says where the committed frames end, so a
 * file that is cut short is told from one whose writer was killed.
 */
#pragma once

#include <errno.h>

#include "origin/rescue/rescue.h"
#include "util/clock.h"

#define DRAFT_SUFFIX ".part"
#define ARCHIVE_SUFFIX ".rescue"
#define FIRST_FRAME 4096
/* A holder whose lock cannot be seen from here counts as dead after this long a silence. */
#define LEASE (10 * RESCUE_BEAT)

/* These are the stored format, in the byte order of the node: see RESCUE_FORMAT. Every format
 * begins with the magic and the number. */
struct header {
    char magic[16];
    uint64_t format;
    uint64_t end; /* of the last committed frame */
    uint64_t entries, bytes;
    int64_t made;
    char host[72];
    uint64_t delivered;
    /* The latest holder: its number, which client of the origin it used (0 once it has let
     * go), and its last sign of life.
     */
    uint64_t turn, client;
    int64_t beat;
    uint64_t sum;
};

struct frame {
    uint64_t size, sum;
};

struct rescue_dir {
    char *origin, *name;
    uid_t uid;
    int top;
    struct traffic *traffic;
};

struct rescue_archive {
    struct rescue_dir *dir;
    char *name, *path;
    int parent, fd;
    struct header header;
    int64_t last_beat; /* by clock_now(); 0 until the header is ours */
    uint64_t offset;   /* of the next frame */
    char *buffer;      /* one frame */
    size_t filled, taken;
    bool maker_dead;
    bool lenient, met_damage; /* see rescue_peek() */
};

/* Counts a system call, and gives its result or a negative errno. */
#define ASK(dir, kind, call)                                                                       \
    ({                                                                                             \
        int64_t began_ = (dir)->traffic ? traffic_begin((dir)->traffic, kind) : 0;                 \
        int result_ = (int)TEMP_FAILURE_RETRY(call);                                               \
        if ((dir)->traffic)                                                                        \
            traffic_end((dir)->traffic, kind, began_, (dir)->name);                                \
        result_ < 0 ? -errno : result_;                                                            \
    })

/* directory.c. These return a descriptor; -ENOENT, with no text, if there is nothing to open. */

int directory_enter_own(struct rescue_dir *dir, bool create, struct why *why);
int directory_open_file(struct rescue_dir *dir, int parent, const char *file, int flags,
                        struct why *why);
/* Only if it is empty. */
void directory_remove(struct rescue_dir *dir);

/* archive.c */

int header_read(struct rescue_dir *dir, int fd, const char *path, struct header *header,
                struct why *why);
/* Durably, and as a sign of life. */
int header_write(struct rescue_archive *archive, struct why *why);
/* Reads all frames, and changes nothing. */
int archive_check(struct rescue_archive *archive, struct why *why);
/* -EAGAIN if somebody has the file's lock. */
int file_lock(struct rescue_dir *dir, int fd);
