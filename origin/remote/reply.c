#include "origin/remote/reply.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/libraries.h"
#include "origin/remote/xml.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

void bytes_add(struct bytes *bytes, const void *more, size_t size)
{
    if (bytes->size + size >= bytes->room) {
        bytes->room = 2 * bytes->size + size + 256;
        bytes->data = must(realloc(bytes->data, bytes->room));
    }
    memcpy(bytes->data + bytes->size, more, size);
    bytes->size += size;
    bytes->data[bytes->size] = 0;
}

void bytes_clear(struct bytes *bytes)
{
    free(bytes->data);
    *bytes = (struct bytes){0};
}

void reply_clear(struct reply *reply)
{
    bytes_clear(&reply->headers);
    bytes_clear(&reply->body);
    *reply = (struct reply){0};
}

void reply_add_line(struct reply *reply, const char *line, size_t size)
{
    auto_free char *name = must(strndup(line, size));
    char *value = strchr(name, ':');

    name[strcspn(name, "\r\n")] = 0;
    if (!strncmp(name, "HTTP/", 5)) {
        reply_clear(reply);
        reply->status = strtol(name + strcspn(name, " "), NULL, 10);
        return;
    }
    if (!value || value >= name + strlen(name))
        return;
    *value++ = 0;
    for (char *c = name; *c; c++)
        *c = tolower((unsigned char)*c);
    value += strspn(value, " \t");
    for (size_t end = strlen(value); end && isblank((unsigned char)value[end - 1]);)
        value[--end] = 0;
    if (!strcmp(name, "server"))
        reply->server = server_named(value);
    bytes_add(&reply->headers, name, strlen(name) + 1);
    bytes_add(&reply->headers, value, strlen(value) + 1);
}

const char *reply_next_header(const struct reply *reply, const char *name)
{
    if (!name)
        return reply->headers.data;
    const char *value = name + strlen(name) + 1, *next = value + strlen(value) + 1;
    return next < reply->headers.data + reply->headers.size ? next : NULL;
}

const char *reply_header(const struct reply *reply, const char *name)
{
    for (const char *each = NULL; (each = reply_next_header(reply, each));)
        if (!strcmp(each, name))
            return each + strlen(each) + 1;
    return NULL;
}

/* Only the code is kept: the rest of an error body can quote the request's credentials. */
static void find_code(void *context, const char *path, const char *text)
{
    struct reply *reply = context;

    if (!strcmp(path, "Error/Code"))
        snprintf(reply->code, sizeof reply->code, "%s", text);
    else if (!strcmp(path, "Error") && !*reply->code)
        snprintf(reply->code, sizeof reply->code, "Error");
}

bool reply_read_code(struct reply *reply)
{
    if (reply->body.size)
        xml_read(reply->body.data, reply->body.size, find_code, reply, NULL);
    return *reply->code;
}

int reply_error(const struct reply *reply)
{
    static const struct {
        const char *code;
        int error;
    } codes[] = {
        {"NoSuchBucket", ENXIO},
        {"NoSuchUpload", EIO},
        {"RequestTimeout", ETIMEDOUT},
        {"IncompleteBody", EIO},
        {"ExpiredToken", EACCES},
        {"InvalidToken", EACCES},
        {"BadDigest", EAGAIN},
        {"EntityTooLarge", EFBIG},
        {"KeyTooLongError", ENAMETOOLONG},
        {"QuotaExceeded", EDQUOT},
        {"XMinioAdminBucketQuotaExceeded", EDQUOT},
        {"ConditionalRequestConflict", EAGAIN},
    };
    static const struct {
        int status, error;
    } statuses[] = {
        {400, EINVAL},       {401, EACCES},    {403, EACCES}, {404, ENOENT},
        {405, EOPNOTSUPP},   {407, EACCES},    {410, ENOENT}, {412, ESTALE},
        {414, ENAMETOOLONG}, {408, ETIMEDOUT}, {413, EFBIG},  {423, EAGAIN},
        {429, EAGAIN},       {451, EACCES},    {507, ENOSPC}, {501, EOPNOTSUPP},
    };

    int named = reply->server == SERVER_XROOTD ? server_xrootd_error(reply->body.data) : 0;
    if (named)
        return named;
    for (size_t i = 0; i < COUNT(codes); i++)
        if (!strcmp(codes[i].code, reply->code))
            return -codes[i].error;
    for (size_t i = 0; i < COUNT(statuses); i++)
        if (statuses[i].status == reply->status)
            return -statuses[i].error;
    return -EIO;
}

struct origin_stat reply_stat(const struct reply *reply, uint64_t size)
{
    struct origin_stat st = web_stat(S_IFREG);

    st.version.size = size;
    st.version.mtime = st.ctime = web_file_time(reply_header(reply, "last-modified"));
    st.version.stamp = web_stamp(reply_header(reply, "etag"));
    return st;
}

const char *web_number(const char *text, uint64_t *number)
{
    char *end;

    if (!text || !isdigit((unsigned char)*text))
        return NULL;
    uint64_t value = strtoull(text, &end, 10);
    if (value > UINT64_C(1) << 62)
        return NULL;
    *number = value;
    return end;
}

int64_t web_time(const char *date)
{
    time_t seconds = date ? libcurl.curl_getdate(date, NULL) : -1;

    return seconds == -1 ? 0 : clock_from_timespec((struct timespec){.tv_sec = seconds});
}

int64_t web_file_time(const char *date)
{
    return web_time(date) ?: ORIGIN_NO_TIME;
}

uint64_t web_stamp(const char *etag)
{
    if (!etag)
        return 0;
    etag += strncmp(etag, "W/", 2) ? 0 : 2;
    etag += *etag == '"';
    size_t size = strcspn(etag, "\"");
    return size ? text_hash(0, etag, size) : 0;
}

struct origin_stat web_stat(uint32_t type)
{
    return (struct origin_stat){.version = {.mtime = ORIGIN_NO_TIME,
                                            .mode = type | (S_ISDIR(type) ? 0755 : 0644),
                                            .nlink = S_ISDIR(type) ? 2 : 1,
                                            .uid = geteuid(),
                                            .gid = getegid()},
                                .ctime = ORIGIN_NO_TIME};
}
