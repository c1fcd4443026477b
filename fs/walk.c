/* With no lease, the kernel follows each lookup on a path by a getattr of what it has just found.
 * Both are one system call, so an answer of the origin that was fresh for the first is so for the
 * second.
 */
#include "fs/request.h"
#include "util/clock.h"

#define ONE_CALL (50 * MILLISECOND) /* the most between two requests of it */

static struct walk *walk_of(const struct request *request)
{
    return &request->session->walks[(unsigned)request->call.pid % MOST_WALKS];
}

void walk_note(const struct request *lookup, fuse_ino_t ino)
{
    struct walk *walk = walk_of(lookup);

    pthread_mutex_lock(&lookup->session->walks_lock);
    walk->ino = ino;
    walk->began = lookup->call.began;
    walk->answered = clock_now();
    walk->pid = lookup->call.pid;
    pthread_mutex_unlock(&lookup->session->walks_lock);
}

int64_t walk_continue(const struct request *request)
{
    struct walk *walk = walk_of(request);
    int64_t began = request->call.began;
    pid_t pid = request->call.pid;

    if (!pid || walk->pid != pid)
        return began;
    pthread_mutex_lock(&request->session->walks_lock);
    if (atomic_exchange(&walk->pid, 0) == pid && request->kind == REQUEST_getattr &&
        request->ino == walk->ino && began - walk->answered < ONE_CALL)
        began = walk->began;
    pthread_mutex_unlock(&request->session->walks_lock);
    return began;
}
