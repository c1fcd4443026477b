#include "daemon/control/control.h"

#include <pthread.h>
#include <string.h>
#include <sys/utsname.h>

#include "util/cleanup.h"

static struct utsname node;

static void read_node(void)
{
    uname(&node);
}

const char *advice_host(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_node);
    return node.nodename;
}

char *advice_quote(const char *word)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                "0123456789_-+./:@,%";

    if (*word && !word[strspn(word, plain)])
        return must(strdup(word));
    char *quoted = must(malloc(5 * strlen(word) + 3)), *out = quoted;
    *out++ = '\'';
    /* No backslash: the log would escape it. */
    for (; *word; word++)
        out = *word == '\'' ? mempcpy(out, "'\"'\"'", 5) : mempcpy(out, word, 1);
    memcpy(out, "'", 2);
    return quoted;
}

struct why advice_recover(const char *state)
{
    auto_free char *quoted = advice_quote(state);
    struct why advice;

    why_set(&advice, 0, "on %s, run: stagefs recover --state %s", advice_host(), quoted);
    return advice;
}

struct why advice_deliver(const char *origin)
{
    auto_free char *quoted = advice_quote(origin);
    struct why advice;

    why_set(&advice, 0,
            "your next mount of that origin delivers them; or on any host, run: stagefs recover %s",
            quoted);
    return advice;
}
