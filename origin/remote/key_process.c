#include "origin/remote/key_process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "origin/remote/aws_file.h"
#include "origin/remote/reply.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/descriptors.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_OUTPUT (64 * KIB)
#define LOOK_EVERY_MS 10
#define CANNOT_RUN 127
#define TIMEOUT "STAGEFS_CREDENTIAL_TIMEOUT"

/* It gets none of our descriptors, terminal or signal settings, and a session that can be killed.
 * posix_spawn() would pass on the daemon's umask of 0, to a program that may store keys. */
static pid_t start(const json_t *words, char *const *environment, int output)
{
    auto_free const char **argv = must(calloc(json_array_size(words) + 1, sizeof *argv));
    sigset_t none;

    for (size_t i = 0; i < json_array_size(words); i++)
        argv[i] = json_string_value(json_array_get(words, i));
    pid_t child = fork();
    if (child)
        return child;
    setsid();
    umask(077);
    for (int number = 1; number < SIGRTMIN; number++)
        signal(number, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    descriptors_silence(true);
    dup2(output, STDOUT_FILENO);
    closefrom(STDERR_FILENO + 1);
    if (argv[0] && !chdir("/"))
        execvpe(argv[0], (char **)argv, environment);
    _exit(CANNOT_RUN);
}

/* Reads until the child has ended, since an agent that it has started may keep the pipe open. */
static int collect(pid_t child, int pipe, int64_t timeout, struct bytes *output, struct why *why)
{
    const int64_t deadline = clock_after(clock_now(), timeout);
    bool ended = false;
    int status = 0;

    while (output->size <= MOST_OUTPUT && (ended || clock_now() < deadline)) {
        char buffer[4096];
        bool ready = poll(&(struct pollfd){pipe, POLLIN}, 1, ended ? 0 : LOOK_EVERY_MS) > 0;
        ssize_t size = ready ? read(pipe, buffer, sizeof buffer) : 0;

        if (size > 0)
            bytes_add(output, buffer, size);
        else if (!ended)
            ended = waitpid(child, &status, WNOHANG) != 0;
        else if (WIFSIGNALED(status))
            return why_set(why, -EACCES, "was ended by signal %d", WTERMSIG(status));
        else if (WEXITSTATUS(status) == CANNOT_RUN)
            return why_set(why, -EACCES, "cannot be run (give its full path, without ~ or $HOME)");
        else
            return status ? why_set(why, -EACCES, "exited with %d", WEXITSTATUS(status)) : 0;
    }
    if (!ended) {
        kill(child, SIGKILL);
        kill(-child, SIGKILL);
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    }
    if (output->size > MOST_OUTPUT)
        return why_set(why, -EACCES, "printed more than %s", units_size(MOST_OUTPUT).text);
    return why_set(why, -EACCES, "did not end within %s (" TIMEOUT ")",
                   units_duration(timeout).text);
}

/* RFC 3339. A time without a zone is in UTC. */
static bool read_time(const char *text, int64_t *time)
{
    struct tm fields = {0};

    text = text ? strptime(text, "%Y-%m-%d", &fields) : NULL;
    text = text && *text ? strptime(text + 1, "%H:%M:%S", &fields) : NULL;
    if (text && *text == '.')
        text += 1 + strspn(text + 1, "0123456789");
    if (text && *text)
        text = strptime(text, " %z", &fields);
    if (!text || *text)
        return false;
    const long offset = fields.tm_gmtoff;
    *time = clock_from_timespec((struct timespec){.tv_sec = timegm(&fields) - offset});
    *time = *time > 0 ? *time : 0;
    return true;
}

static char *field(const json_t *answer, const char *name)
{
    const char *value = json_string_value(json_object_get(answer, name));

    return value && *value ? must(strdup(value)) : NULL;
}

static int read_answer(const struct bytes *output, struct profile *profile, int64_t *expires,
                       struct why *why)
{
    json_auto_t *answer = json_loadb(output->data ?: "", output->size, 0, NULL);
    const json_t *expiration = json_object_get(answer, "Expiration");

    if (!json_is_object(answer))
        return why_set(why, -EACCES, "must print one JSON object, and nothing else");
    if (json_number_value(json_object_get(answer, "Version")) != 1)
        return why_set(why, -EACCES, "must give \"Version\": 1");
    profile->id = field(answer, "AccessKeyId");
    profile->secret = field(answer, "SecretAccessKey");
    profile->token = field(answer, "SessionToken");
    if (!profile->id || !profile->secret)
        return why_set(why, -EACCES, "must give AccessKeyId and SecretAccessKey");
    *expires = FOREVER;
    if (expiration && !json_is_null(expiration) &&
        !read_time(json_string_value(expiration), expires))
        return why_set(why, -EACCES, "must give its Expiration as in 2031-05-17T09:30:00Z");
    return 0;
}

static int run(const json_t *words, char *const *environment, int64_t timeout, struct bytes *output,
               struct why *why)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return why_set(why, -EACCES, "cannot start: %m");
    /* While we hold the other end too, a poll that finds nothing waits. */
    auto_close int reader = ends[0], writer = ends[1];
    pid_t child = start(words, environment, writer);
    if (child < 0)
        return why_set(why, -EACCES, "cannot start: %m");
    return collect(child, reader, timeout, output, why);
}

int key_process_run(const struct profile_place *place, bool other_user, struct profile *profile,
                    int64_t *expires, struct why *why)
{
    json_auto_t *words = aws_words(profile->command);
    auto_free char *home = text_format("HOME=%s", place->home);
    char *const plain[] = {home, "PATH=/usr/local/bin:/usr/bin:/bin", NULL};
    auto_bytes struct bytes output = {0};
    int64_t timeout = 60 * SECOND;
    struct stat st;

    if (getenv(TIMEOUT) && (units_parse_duration(getenv(TIMEOUT), &timeout) || !timeout))
        return why_set(why, -EINVAL, TIMEOUT " is '%s'; give a duration such as 1m",
                       getenv(TIMEOUT));
    if (!json_array_size(words))
        return why_set(why, -EINVAL, "the credential_process in %s lacks a closing quote",
                       profile->file);
    /* sudo may keep a user's HOME. */
    if (stat(profile->file, &st) < 0 || st.st_mode & S_IWOTH || (!geteuid() && st.st_uid))
        return why_set(why, -EACCES,
                       "another user can change %s, so its credential_process is not run; make the "
                       "file yours alone, or give --user",
                       profile->file);
    int rc = run(words, other_user ? plain : environ, timeout, &output, why)
                 ?: read_answer(&output, profile, expires, why);
    if (!rc)
        return 0;
    return why_set(why, rc, "the credential_process in %s (%s) %s; try it in a shell",
                   profile->file, json_string_value(json_array_get(words, 0)), why->text);
}
