#include "rules/line.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/units.h"

#define VALID_WORDS                                                                                \
    "a line takes one of flush, hold, local, log, marker, pack and through, and any of private, "  \
    "pin, inplace and ttl=DURATION or ttl=forever (-private, -pin, -inplace and -ttl take those "  \
    "back)"

/* The kinds come first, in their enum's order. */
static const struct word {
    const char *name;
    enum rule_part part;
    int64_t value;
} words[] = {
    {"flush", PART_KIND, RULE_FLUSH},
    {"hold", PART_KIND, RULE_HOLD},
    {"local", PART_KIND, RULE_LOCAL},
    {"log", PART_KIND, RULE_LOG},
    {"marker", PART_KIND, RULE_MARKER},
    {"pack", PART_KIND, RULE_PACK},
    {"through", PART_KIND, RULE_THROUGH},
    {"private", PART_PRIVATE, true},
    {"-private", PART_PRIVATE, false},
    {"pin", PART_PIN, true},
    {"-pin", PART_PIN, false},
    {"inplace", PART_INPLACE, true},
    {"-inplace", PART_INPLACE, false},
    {"ttl=forever", PART_TTL, FOREVER},
    {"-ttl", PART_TTL, RULE_NO_TTL},
};

const char *rule_kind_name(enum rule_kind kind)
{
    return words[kind].name;
}

static int read_word(const char *text, struct word *word, struct why *why)
{
    for (size_t i = 0; i < COUNT(words); i++)
        if (!strcasecmp(text, words[i].name)) {
            *word = words[i];
            return 0;
        }
    if (strncasecmp(text, "ttl=", 4) != 0)
        return why_set(why, -EINVAL, "unknown word '%.80s'%s; " VALID_WORDS, text,
                       strpbrk(text, "/*.") ? " (a pattern with spaces needs quotes)" : "");
    word->part = PART_TTL;
    if (units_parse_duration(text + 4, &word->value) < 0)
        return why_set(why, -EINVAL, "'%.80s' has no duration such as 0, 200ms, 5s or 1h; %s", text,
                       VALID_WORDS);
    return 0;
}

static int read_words(const char *text, struct line *line, struct why *why)
{
    auto_free char *copy = must(strdup(text));
    const char *said[PART_COUNT] = {0};
    char *rest = copy;

    for (const char *name; (name = strsep(&rest, " \t,")) && *name != '#';) {
        struct word word = {0};
        if (!*name)
            continue;
        int rc = read_word(name, &word, why);
        if (rc < 0)
            return rc;
        if (said[word.part] && line->value[word.part] != word.value)
            return why_set(why, -EINVAL, "'%.80s' contradicts '%.80s'; " VALID_WORDS, name,
                           said[word.part]);
        said[word.part] = name;
        line->value[word.part] = word.value;
        line->parts |= 1U << word.part;
    }
    return line->parts ? 0 : why_set(why, -EINVAL, "no word follows the pattern; " VALID_WORDS);
}

/* Copies the escape at `s` from between double quotes, and returns what follows it. One that C does
 * not have stays as it is, for the pattern to read. */
static const char *unescape(const char *s, char **out)
{
    static const char letters[] = "abfnrtv\"\\", bytes[] = "\a\b\f\n\r\t\v\"\\";
    const char *letter = s[1] ? strchr(letters, s[1]) : NULL;

    if (letter) {
        *(*out)++ = bytes[letter - letters];
        return s + 2;
    }
    if (s[1] <= '3' && strspn(s + 1, "01234567") >= 3 && strncmp(s + 1, "000", 3) != 0) {
        *(*out)++ = (char)((s[1] - '0') * 64 + (s[2] - '0') * 8 + (s[3] - '0'));
        return s + 4;
    }
    *(*out)++ = *s;
    return s + 1;
}

/* Copies the pattern without its quotes, and returns what follows it; NULL if they are not closed.
 */
static const char *take_pattern(const char *s, char *out)
{
    if (*s != '"' && *s != '\'') {
        while (*s && *s != ' ' && *s != '\t') {
            if (*s == '\\' && s[1])
                *out++ = *s++;
            *out++ = *s++;
        }
        return s;
    }
    char quote = *s++;
    while (*s && *s != quote)
        if (*s == '\\' && quote == '"')
            s = unescape(s, &out);
        else
            *out++ = *s++;
    return *s ? s + 1 : NULL;
}

/* Such a file has the lines "rule [SITE] REGEX POLICY ..." and "property NAME VALUE". */
static bool is_swift_policy(const char *text)
{
    static const char *const policies[] = {"DEFAULT", "DIRECT",   "LOCAL",
                                           "GATHER",  "EXTERNAL", "BROADCAST"};
    auto_free char *copy = must(strdup(text));
    char *rest;
    const char *directive = strtok_r(copy, " \t", &rest), *word = strtok_r(NULL, " \t", &rest);

    if (word && !strcmp(directive, "property"))
        return strchr(word, '_') && strtok_r(NULL, " \t", &rest);
    while (word && !strcmp(directive, "rule") && (word = strtok_r(NULL, " \t", &rest)))
        for (size_t i = 0; i < COUNT(policies); i++)
            if (!strcasecmp(word, policies[i]))
                return true;
    return false;
}

int line_parse(const char *text, struct line *line, struct why *why)
{
    auto_free char *pattern = must(calloc(1, strlen(text) + 1));
    const char *rest = take_pattern(text, pattern);
    struct why cause;

    if (!rest)
        return why_set(why, -EINVAL, "the pattern's quote is never closed");
    if (!strncmp(text, "\u201c", 3) || !strncmp(text, "\u2018", 3))
        return why_set(why, -EINVAL, "the pattern is in typographic quotes; use plain ones (\")");
    int rc = read_words(rest, line, why);
    if (rc < 0 && is_swift_policy(text))
        return why_set(why, rc,
                       "this is a Swift CDM policy, not a rules file; write lines such as "
                       "'out/** pack', with the equivalent words that stagefs-rules(5) lists");
    if (rc < 0 && !*rest && strpbrk(pattern, ",;"))
        return why_set(why, rc,
                       "a comma or semicolon does not end a pattern; put a blank before the words");
    if (rc < 0)
        return rc;
    rc = pattern_compile(pattern, &line->pattern, &cause);
    return rc < 0 ? why_set(why, rc, "bad pattern '%.80s': %s", pattern, cause.text) : 0;
}
