#include "origin/inputs/row.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "origin/inputs/cells.h"
#include "origin/remote/remote.h"
#include "util/cleanup.h"
#include "util/text.h"

#define TEXTS_SIZE 65536

void rows_note(struct rows *rows, enum note note, const char *format, ...)
{
    va_list args;

    if (rows->notes[note].count++)
        return;
    rows->notes[note].line = rows->line;
    va_start(args, format);
    vsnprintf(rows->notes[note].text, sizeof rows->notes[note].text, format, args);
    va_end(args);
}

void rows_unchecked(struct rows *rows, const char *what)
{
    rows_note(rows, NOTE_UNCHECKED,
              "'%.80s' is not checked, so damage would go unseen; give " CHECKSUM_NAMES
              " in a column of that name, or in a checksum list",
              what);
}

int rows_bad_checksum(const struct algorithm *expected, struct why *why)
{
    if (expected)
        return why_set(why, -EINVAL,
                       "the checksum is not the %zu hexadecimal digits, or the base64, of %s",
                       2 * expected->size, expected->name);
    return why_set(why, -EINVAL, "the checksum is cut short, or is no " CHECKSUM_NAMES);
}

static int clean_path(char *path, struct why *why)
{
    size_t size = strlen(path);
    char *to = path;

    if (*path == '/')
        return why_set(why, -EINVAL, "the path '%s' leaves the mount; give it relative to the top",
                       path);
    if (size >= PATH_MAX)
        return why_set(why, -EINVAL, "the path is longer than %d bytes", PATH_MAX - 1);
    for (const char *name = path, *end;; name = end + 1) {
        end = strchrnul(name, '/');
        if (end - name == 2 && !strncmp(name, "..", 2))
            return why_set(why, -EINVAL, "the path '%s' leaves the mount; write it without '..'",
                           path);
        if (end - name > NAME_MAX)
            return why_set(why, -EINVAL, "a name in the path is longer than %d bytes", NAME_MAX);
        if (!*end && (!*name || !strcmp(name, ".")))
            return why_set(why, -EINVAL, "the path '%s' names no file", path);
        if (!*end)
            break;
    }
    for (const char *name = path; *name;) {
        size = strcspn(name, "/");
        bool empty = !size || (size == 1 && *name == '.');
        size += name[size] == '/';
        if (!empty)
            to = (char *)memmove(to, name, size) + size;
        name += size;
    }
    *to = 0;
    return 0;
}

struct texts {
    struct texts *earlier;
    size_t used, size;
    char bytes[];
};

void texts_free(struct texts *texts)
{
    while (texts)
        free(TAKE_AS(texts, texts->earlier));
}

/* Room for a text of up to `most` bytes, which end_text() completes. */
static char *start_text(struct rows *rows, size_t most)
{
    struct texts *texts = rows->texts;

    if (!texts || texts->size - texts->used <= most) {
        texts = must(malloc(sizeof *texts + most + TEXTS_SIZE));
        *texts = (struct texts){rows->texts, 0, most + TEXTS_SIZE};
        rows->texts = texts;
    }
    return texts->bytes + texts->used;
}

static char *end_text(struct rows *rows, char *end)
{
    struct texts *texts = rows->texts;

    *end = 0;
    return texts->bytes + TAKE_AS(texts->used, end + 1 - texts->bytes);
}

static char *keep(struct rows *rows, const char *text, size_t length)
{
    return end_text(rows, mempcpy(start_text(rows, length), text, length));
}

/* A copy of a URL's path, or of its end, as a file's name. An S3 key is not encoded. */
static char *keep_decoded(struct rows *rows, const char *url, const char *part)
{
    bool encoded = !remote_scheme_is(url, "s3");
    char *copy = keep(rows, part, strcspn(part, encoded && tolower(*url) != 'f' ? "?#" : ""));
    char *to = copy;

    for (const char *from = copy; *from; from++) {
        bool escape = encoded && *from == '%' && isxdigit((unsigned char)from[1]) &&
                      isxdigit((unsigned char)from[2]) && strncmp(from, "%00", 3);
        *to++ = escape ? strtol((char[]){from[1], from[2], 0}, NULL, 16) : *from;
        from += escape ? 2 : 0;
    }
    *to = 0;
    return copy;
}

static bool is_web(const char *source)
{
    return *source != '/' && !remote_scheme_is(source, "s3");
}

static char *join(struct rows *rows, const char *top, const char *name)
{
    bool encode = *top && is_web(top);
    char *out = mempcpy(start_text(rows, strlen(top) + 1 + 3 * strlen(name)), top, strlen(top));

    *out++ = '/';
    for (; *name; name++)
        if (!encode || isalnum((unsigned char)*name) || strchr("-._~/", *name))
            *out++ = *name;
        else
            out += snprintf(out, 4, "%%%02X", (unsigned char)*name);
    return end_text(rows, out);
}

/* Checks a URL's scheme, and makes a file URL a path. No message quotes a URL, which can hold a
 * secret. */
static int read_source(struct rows *rows, const char **source, struct why *why)
{
    static const char *const schemes[] = {"http:", "https:", "dav:", "davs:", "s3:"};
    const char *text = *source;

    if (*text == '/')
        return 0;
    for (size_t i = 0; i < COUNT(schemes); i++)
        if (!strncasecmp(text, schemes[i], strlen(schemes[i])))
            return 0;
    if (strncasecmp(text, "file:", 5))
        return why_set(
            why, -EINVAL,
            "'%.*s://' cannot be fetched; give an http(s), dav(s), s3 or file URL, or an "
            "absolute path%s",
            (int)remote_scheme(text), text,
            remote_scheme_is(text, "ftp") ? " (many FTP sites also answer https://)" : "");
    const char *path = text + strlen("file:");
    if (!strncmp(path, "//", 2))
        path += strncasecmp(path, "//localhost/", 12) ? 2 : 11;
    if (*path != '/')
        return why_set(why, -EINVAL, "the file URL names a host; write file:///PATH");
    *source = keep_decoded(rows, text, path);
    return 0;
}

static const char *keep_trimmed(struct rows *rows, const char *top)
{
    size_t length = strlen(top);

    while (length && top[length - 1] == '/')
        length--;
    return keep(rows, top, length);
}

int rows_set_base(struct rows *rows, const char *base, struct why *why)
{
    int rc = cell_is_source(base) ? read_source(rows, &base, why)
                                  : why_set(why, -EINVAL, "give a URL or an absolute path");

    if (rc)
        return rc;
    const char *host = base + remote_scheme(base) + 3;
    /* It is shown and stored, as an origin's name is. */
    if (is_web(base) && (strpbrk(base, "?#") || memchr(host, '@', strcspn(host, "/"))))
        return why_set(why, -EINVAL,
                       "the URL of a directory cannot have a query or a user name; give a login in "
                       "~/.netrc, or a table with each file's URL");
    if (*base != '/' && (!*host || *host == '/'))
        return why_set(why, -EINVAL, "the URL names no server");
    auto_free char *real = *base == '/' ? realpath(base, NULL) : NULL;
    rows->given_base = keep_trimmed(rows, base);
    rows->base = keep_trimmed(rows, real ?: base);
    return 0;
}

static const char *keep_sum(struct rows *rows, const struct checksum *sum)
{
    return sum->algorithm ? keep(rows, sum->text, 2 * sum->algorithm->size) : NULL;
}

/* What follows the base in `source`, or NULL. */
static const char *below_base(const struct rows *rows, const char *source)
{
    const char *const tops[] = {rows->given_base, rows->base};

    for (size_t i = 0; rows->base && i < COUNT(tops); i++)
        if (path_within(source, tops[i]) && (*tops[i] || *source == '/'))
            return source + strlen(tops[i]) + strspn(source + strlen(tops[i]), "/");
    return NULL;
}

static const char *name_of_url(const char *url)
{
    const char *path = strchrnul(url + remote_scheme(url) + 3, '/');
    const char *slash = memrchr(url, '/', strcspn(url, is_web(url) ? "?#" : ""));

    return slash < path ? "" : slash + 1;
}

/* `find` also prints the top, and some programs end a directory in a slash. */
static int give(struct rows *rows, char *path, struct input *input, struct why *why)
{
    if (input->listed && (!*path || !strcmp(path, ".") || !strcmp(path, "./"))) {
        rows->top_line = rows->line;
        return 0;
    }
    size_t length = strlen(path);
    if (input->listed && path[length - 1] == '/')
        path[length - 1] = 0;
    return clean_path(path, why) ?: rows->add(rows->context, path, input, why);
}

static int add_relative(struct rows *rows, const struct row *row, struct input *input,
                        struct why *why)
{
    const char *name = row->source;

    if (!rows->base)
        return why_set(why, -EINVAL,
                       "this seems to be %s, which does not say where its files are; give their "
                       "directory or URL with --inputs-base",
                       rows->kind);
    while (!strncmp(name, "./", 2))
        name += 1 + strspn(name + 1, "/");
    input->source = join(rows, rows->base, name);
    return give(rows, row->path ?: row->source, input, why);
}

static void put_off(struct rows *rows, const struct input *input)
{
    if (rows->unnamed_count == rows->unnamed_room) {
        rows->unnamed_room = 2 * rows->unnamed_room + 64;
        rows->unnamed = must(reallocarray(rows->unnamed, rows->unnamed_room, sizeof *input));
    }
    rows->unnamed[rows->unnamed_count++] = *input;
}

int rows_add(struct rows *rows, const struct row *row, struct why *why)
{
    struct input input = {.source = row->source,
                          .algorithm = row->checksum.algorithm,
                          .sum = keep_sum(rows, &row->checksum),
                          .size = row->size,
                          .line = rows->line,
                          .listed = row->listed};

    if (!cell_is_source(row->source))
        return add_relative(rows, row, &input, why);
    int rc = read_source(rows, &input.source, why);
    if (rc || row->path)
        return rc ?: give(rows, row->path, &input, why);

    const char *below = below_base(rows, input.source);
    if (*input.source == '/' && !below) {
        put_off(rows, &input);
        return 0;
    }
    if (*input.source == '/') {
        input.source = join(rows, rows->base, below);
        return give(rows, keep(rows, below, strlen(below)), &input, why);
    }
    char *name = keep_decoded(rows, input.source, below ?: name_of_url(input.source));
    if (!*name && !below)
        return why_set(why, -EINVAL, "the URL ends in no file's name; list single files");
    return give(rows, name, &input, why);
}

int rows_add_ena(struct rows *rows, struct row *row, struct why *why)
{
    size_t scheme = remote_scheme(row->source);
    char *host = row->source + (scheme ? scheme + 3 : 0), *path = strchr(host, '/');

    if (!path)
        return why_set(why, -EINVAL, "a file is not given as HOST/PATH, as in ENA's reports");
    auto_free char *site = text_format("https://%.*s", (int)(path - host), host);
    row->source = join(rows, rows->base ?: site, path + 1);
    row->path = strrchr(path, '/') + 1;
    return rows_add(rows, row, why);
}

int rows_add_gdc(struct rows *rows, struct row *row, char *id, struct why *why)
{
    auto_free char *path = path_join(id, row->source);

    row->path = keep(rows, path, strlen(path));
    row->source = rows->base && *rows->base && is_web(rows->base) ? id : row->path;
    return rows_add(rows, row, why);
}

/* The length of the deepest directory that holds all the unnamed files, or is among them. */
static size_t common_top(const struct rows *rows)
{
    const char *first = rows->unnamed[0].source;
    size_t top = strlen(first);
    bool several = false;

    for (size_t i = 1; i < rows->unnamed_count; i++) {
        const char *source = rows->unnamed[i].source;
        several |= strcmp(first, source) != 0;
        while (top && (strncmp(first, source, top) || !strchr("/", first[top]) ||
                       !strchr("/", source[top])))
            top--;
    }
    return several ? top : (size_t)(path_name(first) - first);
}

int rows_finish(struct rows *rows, struct why *why)
{
    size_t top = rows->unnamed_count ? common_top(rows) : 0;
    int rc = 0;

    for (size_t i = 0; !rc && i < rows->unnamed_count; i++) {
        struct input *input = &rows->unnamed[i];
        const char *name = input->source + top + strspn(input->source + top, "/");
        /* A published checksum list may still have its maker's paths. */
        if (rows->base && input->sum)
            input->source = join(rows, rows->base, name);
        rows->line = input->line;
        rc = give(rows, keep(rows, name, strlen(name)), input, why);
    }
    return rc;
}

void rows_warn(const struct rows *rows, const char *name)
{
    for (size_t i = 0; i < NOTE_COUNT; i++)
        if (rows->notes[i].count > 1)
            log_warning("%s, line %u and %u more: %s", name, rows->notes[i].line,
                        rows->notes[i].count - 1, rows->notes[i].text);
        else if (rows->notes[i].count)
            log_warning("%s, line %u: %s", name, rows->notes[i].line, rows->notes[i].text);
}
