#include "cli/options.h"

#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "cli/commands.h"
#include "util/cleanup.h"
#include "util/text.h"
#include "util/units.h"

enum {
    MOST_FLAGS = 64,
    FIRST_CODE = 256, /* getopt's code for the first flag, above any letter */
    OPERAND = 1
};

int fail(const struct why *why)
{
    log_error("%s", why->text);
    return EXIT_FAILURE;
}

void usage_error(const struct usage *usage, const char *format, ...)
{
    struct why why;
    va_list args;

    va_start(args, format);
    vsnprintf(why.text, sizeof why.text, format, args);
    va_end(args);
    log_error("%s", why.text);
    log_error("usage: stagefs %s; see 'stagefs %.*s --help'", usage->synopsis,
              (int)strcspn(usage->synopsis, " "), usage->synopsis);
    exit(EXIT_USAGE);
}

/* The index of `word` in "a|b|c", or -1. */
static int choose(const char *words, const char *word)
{
    for (int index = 0; *words; index++) {
        size_t length = strcspn(words, "|");
        if (length == strlen(word) && !strncasecmp(words, word, length))
            return index;
        words += length + (words[length] != 0);
    }
    return -1;
}

/* Like an argument, the result lasts as long as the process. */
static const char *join(const char *first, char separator, const char *second)
{
    static struct joined {
        struct joined *next;
        char *text;
    } *volatile all;
    struct joined *joined = NEW(struct joined);

    *joined = (struct joined){all, text_format("%s%c%s", first, separator, second)};
    all = joined;
    return joined->text;
}

/* Returns NULL, or what the value should have been. */
static const char *store(const struct flag *flag, const char *value)
{
    int index;

    switch (flag->kind) {
    case KIND_SWITCH:
        index = choose("no|yes|false|true|off|on|0|1", value);
        *flag->on = index % 2 == 1;
        return index < 0 ? "yes or no" : NULL;
    case KIND_TEXT:
        *flag->text = value;
        return *value ? NULL : flag->argument;
    case KIND_LINES:
    case KIND_LIST:
        *flag->text =
            *flag->text ? join(*flag->text, flag->kind == KIND_LIST ? ',' : '\n', value) : value;
        return *value ? NULL : flag->argument;
    case KIND_SIZE:
        return units_parse_size(value, flag->number) ? "a size such as 64M or 2G" : NULL;
    case KIND_CAPACITY:
        return units_parse_size(value, flag->number) ||
                       (*flag->number && *flag->number < LEAST_CACHE)
                   ? "a size such as 64M or 2G, and of at least 4K"
                   : NULL;
    case KIND_DURATION:
        return units_parse_duration(value, flag->duration) ? "a duration such as 200ms, 5s or 1h"
                                                           : NULL;
    case KIND_NUMBER:
        return value[strspn(value, "0123456789")] || units_parse_size(value, flag->number)
                   ? "a whole number"
                   : NULL;
    case KIND_CHOICE:
        index = choose(flag->argument, value);
        if (index >= 0)
            *flag->choice = index;
        return index < 0 ? flag->argument : NULL;
    }
    abort();
}

static int set(const struct flag *flag, const char *value, struct why *why)
{
    if (!value)
        value = flag->kind == KIND_SWITCH ? "yes" : "";
    const char *wanted = store(flag, value);
    return wanted ? why_set(why, -EINVAL, "--%s takes %s, not '%s'", flag->name, wanted, value) : 0;
}

int options_set(const struct flag *flags, const char *name, const char *value, struct why *why)
{
    for (; flags->name; flags++)
        if (!strcmp(flags->name, name))
            return set(flags, value, why);
    return why_set(why, -ENOENT, "unknown option '%s'", name);
}

static _Noreturn void help(const struct usage *usage, const struct flag *const *flags, int count)
{
    printf("Usage: stagefs %s\n\n%s\n\nOptions:\n", usage->synopsis, usage->about);
    for (int i = 0; i < count; i++) {
        const struct flag *flag = flags[i];
        char letter[] = {'-', flag->letter, ',', ' ', 0};
        auto_free char *left = text_format("%s--%s %s", flag->letter ? letter : "", flag->name,
                                           flag->argument ? flag->argument : "");
        printf(strlen(left) > 24 ? "  %s\n%27s%s\n" : "  %-24s%1s%s\n", left, "", flag->help);
    }
    printf("  %-24s %s\n", "-h, --help", "Show this help");
    exit(EXIT_SUCCESS);
}

/* The flags in getopt's terms. */
struct parser {
    const struct flag *flags[MOST_FLAGS];
    int count;
    struct option longs[MOST_FLAGS + 2];
    char letters[2 * MOST_FLAGS + 4];
    bool given[MOST_FLAGS];
};

static void parser_add(struct parser *parser, const struct flag *flag)
{
    for (; flag && flag->name; flag++) {
        bool is_switch = flag->kind == KIND_SWITCH;
        if (parser->count == MOST_FLAGS)
            abort();
        parser->longs[parser->count + 1] =
            (struct option){flag->name, is_switch ? optional_argument : required_argument, NULL,
                            flag->letter ? flag->letter : FIRST_CODE + parser->count};
        parser->flags[parser->count++] = flag;
        if (flag->letter)
            memcpy(strchr(parser->letters, 0), (char[]){flag->letter, is_switch ? 0 : ':'}, 2);
    }
}

/* The flag that the command line has just named, or NULL. */
static const struct flag *parser_take(struct parser *parser, int code)
{
    for (int i = 0; i < parser->count; i++) {
        const struct flag *flag = parser->flags[i];
        if (parser->longs[i + 1].val != code)
            continue;
        if (!TAKE_AS(parser->given[i], true) && flag->kind == KIND_LIST)
            *flag->text = NULL;
        return flag;
    }
    return NULL;
}

char **options_parse(const struct usage *usage, int argc, char **argv)
{
    /* "-" keeps the arguments in order, so operands can be gathered in the slots already read. */
    struct parser parser = {.longs = {{"help", no_argument, NULL, 'h'}}, .letters = "-:h"};
    struct why why;
    int count = 0;

    parser_add(&parser, usage->flags);
    parser_add(&parser, usage->more);
    optind = 0;
    for (int code, at = 1;
         (code = getopt_long(argc, argv, parser.letters, parser.longs, NULL)) >= 0; at = optind) {
        const struct flag *flag = parser_take(&parser, code);
        if (code == OPERAND && usage->command && count == usage->most) {
            optind = at;
            break;
        }
        if (code == OPERAND)
            argv[count++] = optarg;
        else if (code == 'h')
            help(usage, parser.flags, parser.count);
        else if (code == ':')
            usage_error(usage, "%s needs a value", argv[at]);
        else if (!flag)
            usage_error(usage, "unknown option '%s'", argv[at]);
        else if (set(flag, optarg, &why) < 0)
            usage_error(usage, "%s", why.text);
    }
    if (usage->command)
        *usage->command = optind < argc ? argv + optind : NULL;
    else
        while (optind < argc)
            argv[count++] = argv[optind++];
    argv[count] = NULL;
    if (count < usage->least)
        usage_error(usage, "an argument is missing");
    if (usage->most != ANY_NUMBER && count > usage->most)
        usage_error(usage, "unexpected argument '%s'", argv[usage->most]);
    return argv;
}
