#include "cli/relay.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "util/cleanup.h"
#include "util/descriptors.h"

/* For a sender that goes through the processes one by one. */
#define SENDER_PAUSE_US 100000

bool relay_take(int number)
{
    sigset_t one;

    sigemptyset(&one);
    sigaddset(&one, number);
    return sigtimedwait(&one, NULL, &(struct timespec){0}) == number;
}

static _Noreturn void be_witness(int socket)
{
    prctl(PR_SET_NAME, "stagefs-witness");
    descriptors_close_all(socket);
    descriptors_silence(true);
    for (int number; read(socket, &number, sizeof number) == sizeof number;)
        send(socket, &(bool){relay_take(number)}, sizeof(bool), MSG_NOSIGNAL);
    _exit(EXIT_SUCCESS);
}

static bool witnessed(int socket, int number)
{
    bool seen = false;

    usleep(SENDER_PAUSE_US);
    return send(socket, &number, sizeof number, MSG_NOSIGNAL) > 0 &&
           read(socket, &seen, sizeof seen) > 0 && seen;
}

static int relay(pid_t task, int witness, void (*on_term)(void))
{
    sigset_t all;
    int status;

    sigfillset(&all);
    for (;;) {
        for (pid_t child; (child = waitpid(-1, &status, WNOHANG)) > 0;)
            if (child == task)
                return status;
        int number = sigwaitinfo(&all, NULL);
        if (number < 0 || number == SIGCHLD)
            continue;
        if (!witnessed(witness, number))
            kill(task, number);
        if (number == SIGTERM && on_term)
            TAKE(on_term)();
    }
}

int relay_signals(pid_t task, void (*on_term)(void))
{
    int ends[2] = {-1, -1};
    pid_t witness = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ? -1 : fork();

    if (!witness)
        be_witness(ends[1]);
    cleanup_close(&ends[1]);
    int status = relay(task, ends[0], on_term);
    cleanup_close(&ends[0]);
    if (witness > 0)
        waitpid(witness, NULL, 0);
    return status;
}
