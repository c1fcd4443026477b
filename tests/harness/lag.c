/* For LD_PRELOAD: pauses the threads of stagefs at random, where they wake and where they answer,
 * as a busy machine would. A place is paused less the more often it is passed, so that rare events
 * come late and hot loops still end. LONGEST is in microseconds. */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef LONGEST
#define LONGEST 100000
#endif
#define PLACES 4093
#define FIRST_ODDS 6

static void lag(const void *place)
{
    static atomic_uint passes[PLACES];
    int error = errno;
    unsigned dice[2];

    if (!strncmp(program_invocation_short_name, "stagefs", strlen("stagefs")) &&
        getrandom(dice, sizeof(dice), 0) > 0 &&
        dice[0] % (FIRST_ODDS + passes[(uintptr_t)place % PLACES]++) == 0)
        usleep(dice[1] % LONGEST);
    errno = error;
}

#define LAGGING(type, name, parameters, ...)                                                       \
    type name parameters                                                                           \
    {                                                                                              \
        static __typeof__(name) *_Atomic real;                                                     \
        if (!real)                                                                                 \
            real = (__typeof__(name) *)dlsym(RTLD_NEXT, #name);                                    \
        type result = real(__VA_ARGS__);                                                           \
        lag(__builtin_return_address(0));                                                          \
        return result;                                                                             \
    }

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
LAGGING(int, pthread_mutex_unlock, (pthread_mutex_t * mutex), mutex)
LAGGING(int, sigtimedwait, (const sigset_t *set, siginfo_t *info, const struct timespec *span), set,
        info, span)
LAGGING(int, sigwaitinfo, (const sigset_t *set, siginfo_t *info), set, info)
LAGGING(int, poll, (struct pollfd * fds, nfds_t count, int timeout), fds, count, timeout)
LAGGING(ssize_t, read, (int fd, void *data, size_t size), fd, data, size)
LAGGING(ssize_t, writev, (int fd, const struct iovec *parts, int count), fd, parts, count)
LAGGING(ssize_t, recv, (int fd, void *data, size_t size, int flags), fd, data, size, flags)
LAGGING(ssize_t, send, (int fd, const void *data, size_t size, int flags), fd, data, size, flags)
LAGGING(int, close, (int fd), fd)
LAGGING(pid_t, fork, (void))
LAGGING(pid_t, waitpid, (pid_t pid, int *status, int options), pid, status, options)
LAGGING(int, umount2, (const char *path, int flags), path, flags)
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
