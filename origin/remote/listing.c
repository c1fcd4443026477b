#include "origin/remote/listing.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/reply.h"
#include "origin/remote/url.h"
#include "origin/remote/xml.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"

#define MOST_ITEMS 500000

void listing_clear(struct listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->items[i].name);
    free(listing->items);
    free(listing->next);
    *listing = (struct listing){0};
}

/* Takes the item's name. */
static void add(struct listing *listing, struct listed item)
{
    if (listing->count == listing->room) {
        listing->room = 2 * listing->room + 16;
        listing->items = must(reallocarray(listing->items, listing->room, sizeof item));
    }
    listing->items[listing->count++] = item;
}

static void replace(char **field, const char *text)
{
    free(*field);
    *field = must(strdup(text));
}

/* What follows `prefix` in `text`, or NULL. */
static const char *after(const char *text, const char *prefix)
{
    size_t size = strlen(prefix);

    return strncmp(text, prefix, size) ? NULL : text + size;
}

bool listing_name_ok(const char *name)
{
    return *name && strlen(name) <= NAME_MAX && !strchr(name, '/') && strcmp(name, ".") &&
           strcmp(name, "..");
}

bool listing_key_ok(const char *key)
{
    while (*key) {
        size_t size = strcspn(key, "/");
        auto_free char *name = must(strndup(key, size));
        if (!listing_name_ok(name))
            return false;
        key += size + (key[size] == '/');
    }
    return true;
}

/* The name in `directory` that a link leads to, "" for the directory itself, or NULL. */
static char *link_name(const char *link, const char *directory)
{
    const char *scheme = strstr(link, "://");

    if (scheme && scheme < strchrnul(link, '/'))
        link = strchrnul(scheme + 3, '/');
    else if (*link != '/')
        directory = "";
    while (after(link, "./"))
        link += 2;
    auto_free char *path = url_decode(link + strspn(link, "/"));
    if (!path)
        return NULL;
    for (size_t size = strlen(path); size && path[size - 1] == '/';)
        path[--size] = 0;
    if (!path_within(path, directory))
        return NULL;
    const char *name = path + strlen(directory);
    name += *name == '/';
    return !*name || listing_name_ok(name) ? must(strdup(name)) : NULL;
}

/* WebDAV */

struct dav_reader {
    struct listing *listing;
    const char *path;
    char *href;
    struct listed item;
    uint64_t status;
    bool found, missing, too_many;
};

static void dav_property(struct listed *item, const char *name, const char *text)
{
    struct version *version = &item->st.version;

    if (!strcmp(name, "resourcetype/collection"))
        version->mode = S_IFDIR;
    else if (!strcmp(name, "getcontentlength"))
        item->sized |= web_number(text, &version->size) != NULL;
    else if (!strcmp(name, "getlastmodified") && *text)
        version->mtime = web_time(text);
    else if (!strcmp(name, "getetag") && *text)
        version->stamp = web_stamp(text);
}

static void dav_response(struct dav_reader *reader)
{
    struct listed item = TAKE_AS(reader->item, (struct listed){0});
    auto_free char *href = TAKE(reader->href);
    auto_free char *name = href ? link_name(href, reader->path) : NULL;
    uint64_t status = TAKE_AS(reader->status, 0);
    struct listing *listing = reader->listing;

    if (name && !*name && status == 404)
        reader->missing = true;
    reader->too_many |= listing->count > MOST_ITEMS;
    if (!name || (status && status / 100 != 2) || reader->too_many)
        return;
    struct version said = item.st.version;
    item.st = web_stat(said.mode ?: S_IFREG);
    item.st.version.mtime = item.st.ctime = said.mtime ?: ORIGIN_NO_TIME;
    if (said.mode) {
        item.sized = true;
    } else {
        item.st.version.size = said.size;
        item.st.version.stamp = said.stamp;
    }
    item.name = TAKE(name);
    add(listing, item);
    if (!*item.name && !TAKE_AS(reader->found, true)) {
        listing->items[listing->count - 1] = listing->items[0];
        listing->items[0] = item;
    }
}

static void dav_element(void *context, const char *path, const char *text)
{
    struct dav_reader *reader = context;
    const char *property = after(path, "multistatus/response/propstat/prop/");

    text += strspn(text, " \t\r\n");
    if (property) {
        dav_property(&reader->item, property, text);
    } else if (!strcmp(path, "multistatus/response/href")) {
        replace(&reader->href, text);
        reader->href[strcspn(reader->href, "\r\n")] = 0;
    } else if (!strcmp(path, "multistatus/response/status")) {
        text += strcspn(text, " ");
        web_number(text + strspn(text, " "), &reader->status);
    } else if (!strcmp(path, "multistatus/response")) {
        dav_response(reader);
    }
}

/* nginx copies a name's bytes into <displayname>, where one that XML forbids would spoil the whole
 * listing. All that is read here is ASCII or percent-decoded, so such bytes can be encoded. Where
 * links are `literal`, not encoded at all, so is the percent sign. */
static void encode_odd_bytes(const char *bytes, size_t size, bool literal, struct bytes *clean)
{
    size_t plain = size >= 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0;

    for (size_t at = plain; at < size; at++) {
        unsigned char byte = bytes[at];
        char code[4];
        if (byte < 0x7f && (byte >= ' ' || byte == '\t' || byte == '\r' || byte == '\n') &&
            !(literal && byte == '%'))
            continue;
        snprintf(code, sizeof code, "%%%02X", byte);
        bytes_add(clean, bytes + plain, at - plain);
        bytes_add(clean, code, 3);
        plain = at + 1;
    }
    bytes_add(clean, bytes + plain, size - plain);
}

int listing_read_dav(const char *bytes, size_t size, const char *path, struct listing *listing,
                     struct why *why)
{
    struct dav_reader reader = {listing, path};
    auto_bytes struct bytes clean = {0};

    listing->server = server_of_listing(bytes, size) ?: listing->server;
    encode_odd_bytes(bytes, size, listing->server == SERVER_XROOTD, &clean);
    int rc = xml_read(clean.data, clean.size, dav_element, &reader, why);
    free(reader.href);
    if (rc)
        return rc;
    if (reader.too_many)
        return why_set(why, -EMSGSIZE, "the directory has more than %d names", MOST_ITEMS);
    if (reader.missing)
        return -ENOENT;
    if (!reader.found)
        return why_set(why, -EPROTO, "the server's answer does not describe /%s", path);
    return 0;
}

/* S3 */

struct s3_reader {
    struct listing *listing;
    struct listed item;
    bool listed, encoded, truncated;
};

static void s3_element(void *context, const char *path, const char *text)
{
    struct s3_reader *reader = context;
    struct listed *item = &reader->item;

    reader->listed |= !strcmp(path, "ListBucketResult");
    if (!(path = after(path, "ListBucketResult/")))
        return;
    if (!strcmp(path, "Contents/Key") || !strcmp(path, "CommonPrefixes/Prefix"))
        replace(&item->name, text);
    else if (!strcmp(path, "Contents/Size"))
        item->sized = web_number(text, &item->st.version.size);
    else if (!strcmp(path, "EncodingType"))
        reader->encoded = !strcmp(text, "url");
    else if (!strcmp(path, "IsTruncated"))
        reader->truncated = !strcmp(text, "true");
    else if (!strcmp(path, "NextContinuationToken"))
        replace(&reader->listing->next, text);
    else if ((!strcmp(path, "Contents") || !strcmp(path, "CommonPrefixes")) && item->name)
        add(reader->listing, TAKE_AS(*item, (struct listed){0}));
}

/* Returns false for a key that was not asked for. */
static bool s3_name(struct listed *item, const char *prefix, bool encoded)
{
    for (char *plus = item->name; encoded && (plus = strchr(plus, '+'));)
        *plus = ' ';
    auto_free char *key = encoded ? url_decode(item->name) : must(strdup(item->name));
    /* A key with a NUL gets a name that is not listed, but still keeps its directory in being. */
    const char *name = key ? after(key, prefix) : "..";
    if (!name)
        return false;
    replace(&item->name, name);
    /* A symlink is a small object, which only its metadata tells from a file. */
    uint64_t size = item->st.version.size;
    if (!*name || name[strlen(name) - 1] == '/')
        item->st.version.mode = S_IFDIR;
    else if (item->sized && (!size || size >= PATH_MAX))
        item->st.version.mode = S_IFREG;
    return true;
}

int listing_read_s3(const char *bytes, size_t size, const char *prefix, struct listing *listing,
                    struct why *why)
{
    struct s3_reader reader = {listing};
    int rc = xml_read(bytes, size, s3_element, &reader, why);

    free(reader.item.name);
    if (rc)
        return rc;
    if (!reader.listed)
        return why_set(why, -EPROTO, "the server's answer is not a listing of a bucket");
    if (!reader.truncated)
        free(TAKE(listing->next));
    else if (!listing->next || !*listing->next)
        return why_set(why, -EPROTO, "the server cut a listing short and gave no next page");
    for (size_t i = 0; i < listing->count; i++)
        if (!s3_name(&listing->items[i], prefix, reader.encoded))
            return why_set(why, -EPROTO, "the server listed keys that were not asked for");
    return 0;
}

/* Index pages */

static void decode_entities(char *text)
{
    static const char *const entities[][2] = {
        {"&amp;", "&"}, {"&#43;", "+"}, {"&#39;", "'"}, {"&#x27;", "'"}, {"&apos;", "'"}};
    char *to = text;

    for (const char *from = text; *from;) {
        size_t i = 0;
        while (i < COUNT(entities) && !after(from, entities[i][0]))
            i++;
        *to++ = i < COUNT(entities) ? *entities[i][1] : *from;
        from += i < COUNT(entities) ? strlen(entities[i][0]) : 1;
    }
    *to = 0;
}

static void html_tag(const char *tag, const char *path, struct listing *listing)
{
    const char *value = strcasestr(tag, "href=");

    if (!value)
        return;
    value += strlen("href=");
    const char *ends = *value == '"' ? "\"" : *value == '\'' ? "'" : " \t\r\n";
    value += *ends != ' ';
    auto_free char *link = must(strndup(value, strcspn(value, ends)));
    decode_entities(link);
    /* Not sorting links, and nothing with a scheme or a host. */
    if (!*link || strpbrk(link, "?#") || link[strcspn(link, ":/")] == ':' || after(link, "//"))
        return;
    auto_free char *name = link_name(link, path);
    if (name && *name)
        add(listing,
            (struct listed){TAKE(name),
                            .st.version.mode = link[strlen(link) - 1] == '/' ? S_IFDIR : S_IFREG});
}

void listing_read_html(const char *text, const char *path, struct listing *listing)
{
    while (listing->count < MOST_ITEMS && (text = strchr(text, '<'))) {
        size_t size = strcspn(++text, "<>");
        auto_free char *tag = must(strndup(text, size));
        if (size > 2 && strchr("aA", tag[0]) && strchr(" \t\r\n", tag[1]))
            html_tag(tag, path, listing);
        text += size;
    }
}

int listing_give(const struct listing *listing, struct map *seen, bool complete,
                 origin_name_fn *each, void *context)
{
    for (size_t i = 0; i < listing->count; i++) {
        const struct listed *item = &listing->items[i];
        size_t size = strlen(item->name);
        size -= size && item->name[size - 1] == '/';
        auto_free char *name = must(strndup(item->name, size));
        if (!listing_name_ok(name) || map_put(seen, text_hash(0, name, size) ?: 1)->number++)
            continue;
        int rc = each(context, name, item->st.version.mode & S_IFMT,
                      complete && item->sized ? &item->st : NULL);
        if (rc)
            return rc;
    }
    return 0;
}
