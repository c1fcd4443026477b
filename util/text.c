#include "util/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "util/cleanup.h"

char *text_format(const char *format, ...)
{
    char *text;
    va_list args;

    va_start(args, format);
    int size = vasprintf(&text, format, args);
    va_end(args);
    return must(size < 0 ? NULL : text);
}

/* Line and paragraph separators, and the codes that turn the direction of what follows. */
static bool steers_display(uint32_t code)
{
    return (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

/* The length of the printable character at `s`, or 0. */
static size_t printable(const unsigned char *s)
{
    static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};

    if (*s < 0x80)
        return *s >= ' ' && *s != 0x7f && *s != '\\';
    if (*s < 0xc0 || *s > 0xf4)
        return 0;
    size_t length = *s >= 0xf0 ? 4 : *s >= 0xe0 ? 3 : 2;
    uint32_t code = *s & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((s[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (s[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code < 0xe000;
    bool valid = code >= least[length] && code <= 0x10ffff && !surrogate;
    return valid && !steers_display(code) ? length : 0;
}

char *text_escape(const char *raw)
{
    char *escaped = must(malloc(4 * strlen(raw) + 1)), *out = escaped;

    for (const unsigned char *s = (const unsigned char *)raw; *s;) {
        size_t length = printable(s);
        if (length)
            out = mempcpy(out, s, length);
        else
            out += snprintf(out, 5, "\\x%02x", *s);
        s += length ? length : 1;
    }
    *out = 0;
    return escaped;
}

char *text_unescape(const char *escaped)
{
    char *raw = must(malloc(strlen(escaped) + 1)), *out = raw;

    for (const char *s = escaped; *s; s++)
        if (s[0] == '\\' && s[1] == 'x' && isxdigit((unsigned char)s[2]) &&
            isxdigit((unsigned char)s[3])) {
            *out++ = (char)strtol((char[]){s[2], s[3], 0}, NULL, 16);
            s += 3;
        } else {
            *out++ = *s;
        }
    *out = 0;
    return raw;
}

json_t *text_json(const char *raw)
{
    auto_free char *escaped = text_escape(raw);

    return json_string(escaped);
}

size_t text_bom(const char *text)
{
    return strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3;
}

/* FNV-1a. */
uint64_t text_hash(uint64_t hash, const void *bytes, size_t size)
{
    const unsigned char *byte = bytes;

    if (!hash)
        hash = UINT64_C(0xcbf29ce484222325);
    while (size--)
        hash = (hash ^ *byte++) * UINT64_C(0x100000001b3);
    return hash;
}

char *path_join(const char *directory, const char *name)
{
    return text_format("%s%s%s", directory, *directory && *name ? "/" : "", name);
}

bool path_within(const char *path, const char *top)
{
    size_t length = strlen(top);

    return !length || (!strncmp(path, top, length) && (!path[length] || path[length] == '/'));
}

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');

    return slash ? slash + 1 : path;
}
