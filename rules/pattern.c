#include "rules/rules.h"

#include <ctype.h>
#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <wctype.h>

#include "util/cleanup.h"
#include "util/text.h"

/* A pattern is a string of tokens. Those from 1 to 255 stand for that byte. */
enum {
    END = 0,
    STAR = 256,  /* any bytes of one component */
    DIRECTORIES, /* any number of whole components, each with its slash */
    ANY,         /* one byte of a component */
    SET          /* and up: one byte of sets[token - SET] */
};

struct set {
    uint8_t bits[32];
};

struct pattern {
    char *body; /* the text, without its outer slashes */
    uint32_t *tokens;
    struct set *sets;
    unsigned set_count;
    unsigned top_depth;
    bool anchored; /* matched against the path, not against the name */
    bool directories_only;
};

static void set_add(struct set *set, unsigned low, unsigned high)
{
    for (unsigned byte = low; byte <= high; byte++)
        set->bits[byte / 8] |= 1U << byte % 8;
}

/* Adds a class such as "[:digit:]". Returns its length, 0 if `text` is none, or -EINVAL. */
static int set_add_class(struct set *set, const char *text, struct why *why)
{
    const char *end = strncmp(text, "[:", 2) ? NULL : strchr(text, ']');

    if (!end || end < text + 3 || end[-1] != ':')
        return 0;
    auto_free char *name = must(strndup(text + 2, end - text - 3));
    wctype_t class = wctype(name);
    if (!class)
        return why_set(why, -EINVAL, "there is no character class [:%s:]", name);
    for (unsigned byte = 1; byte < 128; byte++)
        if (iswctype(byte, class))
            set_add(set, byte, byte);
    return (int)(end + 1 - text);
}

/* Takes one byte, which a backslash may precede. Returns 0, and stays, at the end. */
static unsigned char take_byte(const char **text)
{
    *text += **text == '\\';
    return **text ? *(*text)++ : 0;
}

/* Reads what follows a "[", with the "]". */
static int read_set(const char **text, struct set *set, struct why *why)
{
    bool negated = **text == '!' || **text == '^';
    const char *s = *text + negated;

    *set = (struct set){0};
    do {
        int length = set_add_class(set, s, why);
        if (length < 0)
            return length;
        s += length;
        if (length)
            continue;
        unsigned char first = take_byte(&s);
        if (!first)
            return why_set(why, -EINVAL, "a [ is never closed; write \\[ for the character");
        set_add(set, first, first);
        if (s[0] == '-' && s[1] && s[1] != ']') {
            s++;
            set_add(set, first, take_byte(&s));
        }
    } while (*s != ']');
    for (size_t i = 0; negated && i < sizeof set->bits; i++)
        set->bits[i] ^= 0xff;
    *text = s + 1;
    return 0;
}

static int read_tokens(struct pattern *pattern, const char *s, struct why *why)
{
    uint32_t *out = pattern->tokens;

    while (*s) {
        size_t stars = strspn(s, "*");
        bool first = out == pattern->tokens || out[-1] == '/' || out[-1] == DIRECTORIES;

        if (stars > 1 && first && s[stars] == '/') {
            *out++ = DIRECTORIES;
            s += stars + 1;
        } else if (stars) {
            if (stars > 1 && first && !s[stars])
                *out++ = DIRECTORIES;
            *out++ = STAR;
            s += stars;
        } else if (*s == '?') {
            *out++ = ANY;
            s++;
        } else if (*s == '[') {
            size_t count = ++pattern->set_count;
            pattern->sets = must(reallocarray(pattern->sets, count, sizeof(struct set)));
            s++;
            int rc = read_set(&s, &pattern->sets[count - 1], why);
            if (rc < 0)
                return rc;
            *out++ = SET + count - 1;
        } else if (*s == '\\' && isalnum((unsigned char)s[1])) {
            return why_set(why, -EINVAL,
                           "write / between directories, or \\\\ for a backslash in a name");
        } else if ((*out++ = take_byte(&s)) == END) {
            return why_set(why, -EINVAL, "it ends in a backslash; write \\\\ for the character");
        }
    }
    return 0;
}

static unsigned top_depth(const uint32_t *token)
{
    unsigned depth = 0, top = 0;

    for (bool plain = true; *token != END && *token != DIRECTORIES; token++)
        if (*token == '/') {
            depth++;
            top = plain ? depth : top;
            plain = true;
        } else if (*token >= STAR) {
            plain = false;
        }
    return top;
}

/* Whether no component is empty, "." or "..". */
static bool components_valid(const char *text)
{
    for (;; text++) {
        size_t length = strcspn(text, "/");
        if (length <= 2 && strspn(text, ".") == length)
            return false;
        text += length;
        if (!*text)
            return true;
    }
}

int pattern_compile(const char *text, struct pattern **pattern, struct why *why)
{
    auto_free char *body = must(strdup(text + (*text == '/')));
    size_t length = strlen(body);
    bool directories_only = length && body[length - 1] == '/';

    body[length - directories_only] = 0;
    if (*text == '!')
        return why_set(why, -EINVAL,
                       "a pattern cannot be negated; give those paths a later line, or write \\! "
                       "for the character");
    if (!components_valid(body))
        return why_set(why, -EINVAL,
                       "no path has an empty, '.' or '..' component; write the path from the "
                       "mount's root, as in /out/**");

    struct pattern *made = NEW(struct pattern);
    made->anchored = *text == '/' || strchr(body, '/');
    made->directories_only = directories_only;
    made->tokens = must(calloc(length + 1, sizeof *made->tokens));
    int rc = read_tokens(made, body, why);
    if (rc < 0) {
        pattern_free(made);
        return rc;
    }
    made->top_depth = top_depth(made->tokens);
    made->body = TAKE(body);
    *pattern = made;
    return 0;
}

void pattern_free(struct pattern *pattern)
{
    if (!pattern)
        return;
    free(pattern->body);
    free(pattern->tokens);
    free(pattern->sets);
    free(pattern);
}

static bool accepts(const struct pattern *pattern, uint32_t token, unsigned char byte)
{
    if (token < STAR)
        return token == byte;
    if (!byte || byte == '/')
        return false;
    return token == ANY || pattern->sets[token - SET].bits[byte / 8] >> byte % 8 & 1;
}

/* A wildcard that can take more: the token after it, and the end of what it has taken. */
struct choice {
    const uint32_t *token;
    const char *at;
};

/* Only the latest wildcard of each kind is ever asked to take more, as whatever an earlier one
 * could take, it can too. That is what rules out exponential time. A `depth` other than 0 ends
 * it after that many components. */
static bool match(const struct pattern *pattern, const char *at, const char *name, unsigned depth)
{
    const uint32_t *token = pattern->tokens;
    struct choice star = {0}, deep = {0};

    for (;;) {
        if (depth == 1 && *token == '/' && (*at == '/' || !*at))
            return true;
        if (*token == STAR) {
            star = (struct choice){++token, at};
        } else if (*token == DIRECTORIES) {
            if (token[1] == STAR && token[2] == END)
                return true;
            deep = (struct choice){++token, at};
        } else if (accepts(pattern, *token, *at)) {
            if (*token++ == END)
                return true;
            if (*at++ == '/') {
                star.token = NULL;
                depth -= !!depth;
            }
        } else if (star.token && *star.at && *star.at != '/') {
            token = star.token;
            at = ++star.at;
        } else if (deep.token && deep.at < name) {
            token = deep.token;
            at = deep.at = strchrnul(deep.at, '/') + 1;
            star.token = NULL;
        } else {
            return false;
        }
    }
}

bool pattern_match(const struct pattern *pattern, const char *path, const char *name,
                   bool directory)
{
    return (directory || !pattern->directories_only) &&
           match(pattern, pattern->anchored ? path : name, name, 0);
}

char *pattern_sample_directory(const struct pattern *pattern)
{
    if (!pattern->directories_only)
        return NULL;
    char *path = must(calloc(1, strlen(pattern->body) + 1)), *out = path;
    for (const uint32_t *token = pattern->tokens; *token != END; token++) {
        unsigned char byte = *token < STAR ? *token : '~';
        while (*token >= SET && byte != '~' + 1 && !accepts(pattern, *token, byte))
            byte--;
        if (*token != DIRECTORIES)
            *out++ = byte ?: '~';
    }
    return path;
}

char *pattern_for_contents(const struct pattern *pattern, bool any_depth)
{
    if (any_depth && pattern->anchored)
        return NULL;
    return text_format("%s%s/**", any_depth ? "**/" : "", pattern->body);
}

size_t pattern_top(const struct pattern *pattern, const char *path)
{
    const char *end = path;

    for (unsigned depth = 0; depth < pattern->top_depth; depth++)
        end = strchrnul(end + 1, '/');
    return end - path;
}

bool pattern_top_holds(const struct pattern *pattern, const char *path)
{
    return !pattern->top_depth || match(pattern, path, path, pattern->top_depth);
}

char *path_clean(const char *text)
{
    auto_free char *path = must(calloc(1, strlen(text) + 1));
    char *out = path;

    for (size_t length; *text; text += length + (text[length] == '/')) {
        length = strcspn(text, "/");
        if (length == 2 && !strncmp(text, "..", 2))
            return NULL;
        if (length == 0 || (length == 1 && *text == '.'))
            continue;
        if (out != path)
            *out++ = '/';
        out = mempcpy(out, text, length);
    }
    return TAKE(path);
}
