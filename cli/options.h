/* A command's options, from one table that also makes its --help.
 *
 *     int64_t timeout = FOREVER;
 *     const struct flag flags[] = {FLAG_DURATION("timeout", &timeout, "Give up after this"), {0}};
 *     const struct usage usage = {"sync [options] PATH", "Flushes PATH.", flags, 1, 1};
 *     char **operands = options_parse(&usage, argc, argv);
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "util/log.h"

enum flag_kind {
    KIND_SWITCH,
    KIND_TEXT,
    KIND_LINES,
    KIND_LIST,
    KIND_SIZE,
    KIND_CAPACITY,
    KIND_DURATION,
    KIND_NUMBER,
    KIND_CHOICE
};

/* A table ends with {0}. A switch also takes =yes or =no. */
struct flag {
    const char *name;
    enum flag_kind kind;
    union {
        bool *on;
        const char **text;
        uint64_t *number;
        int64_t *duration;
        unsigned *choice;
    };
    const char *argument; /* its name in the help; for a choice, the words: "a|b|c" */
    const char *help;
    char letter;
};

/* clang-format off */
#define FLAG_SWITCH(n, to, h)        {n, KIND_SWITCH, {.on = (to)}, NULL, h}
#define FLAG_TEXT(n, arg, to, h)     {n, KIND_TEXT, {.text = (to)}, arg, h}
/* May be repeated: each use adds a line to the text. */
#define FLAG_LINES(n, arg, to, h)    {n, KIND_LINES, {.text = (to)}, arg, h}
/* The same with commas, and the command line's list replaces the default. */
#define FLAG_LIST(n, arg, to, h)     {n, KIND_LIST, {.text = (to)}, arg, h}
#define FLAG_SIZE(n, to, h)          {n, KIND_SIZE, {.number = (to)}, "SIZE", h}
/* The size of a cache: one that can hold something, or 0. */
#define FLAG_CAPACITY(n, to, h)      {n, KIND_CAPACITY, {.number = (to)}, "SIZE", h}
#define FLAG_DURATION(n, to, h)      {n, KIND_DURATION, {.duration = (to)}, "D", h}
#define FLAG_NUMBER(n, to, h)        {n, KIND_NUMBER, {.number = (to)}, "N", h}
/* Stores the word's index, so `to` may point to an enum in the same order. */
#define FLAG_CHOICE(n, words, to, h) {n, KIND_CHOICE, {.choice = (to)}, words, h}
/* clang-format on */

#define ANY_NUMBER (-1)

struct usage {
    const char *synopsis; /* starts with the command's name */
    const char *about;
    const struct flag *flags; /* may be NULL */
    int least, most;          /* operands; `most` may be ANY_NUMBER */
    /* If set, a command to run may follow: after "--", or after `most` operands. It is stored here,
     * NULL-terminated; NULL if there is none. */
    char ***command;
    const struct flag *more; /* a second table, for options that commands share */
};

/* Returns the operands, NULL-terminated, which last as long as the process. Exits after --help,
 * and with EXIT_USAGE after a mistake. */
char **options_parse(const struct usage *usage, int argc, char **argv);

/* Sets the option `name` (without dashes) from its text, which must outlive the option. `value`
 * may be NULL for a switch. -ENOENT for an unknown name, -EINVAL for a bad value. */
int options_set(const struct flag *flags, const char *name, const char *value, struct why *why);

/* Reports a mistake in the command line, and exits with EXIT_USAGE. */
_Noreturn void usage_error(const struct usage *usage, const char *format, ...) PRINTF(2, 3);

/* Logs `why`, and returns EXIT_FAILURE. */
int fail(const struct why *why);
