/* s3://BUCKET/PREFIX. A directory is a marker (an empty object whose key ends in a slash) or just
 * the keys below it. A symlink is an object that holds its target. A rename is a copy and a delete.
 */
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/parallel.h"
#include "origin/remote/remote.h"
#include "origin/remote/subdirs.h"
#include "origin/remote/upload.h"
#include "origin/remote/web.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/text.h"

#define MOST_KEY 1024
#define FILES_BEFORE_TEST 4 /* as many as the test of conditions has requests */
#define ENDPOINT "?endpoint="

struct s3 {
    struct web web;
    struct keys *keys;
    struct bucket bucket;
    struct subdirs *subdirs;
    atomic_uint new_files;
    char *prefix; /* "" or ending in a slash */
};

static char *key_of(const struct s3 *s3, const char *path, bool directory)
{
    return text_format("%s%s%s", s3->prefix, path, directory && *path ? "/" : "");
}

static int check_key(const char *key)
{
    json_auto_t *unicode = json_string(key);

    if (!unicode)
        return why_set(origin_detail(), -EILSEQ, "an S3 key must be UTF-8");
    if (strlen(key) > MOST_KEY)
        return why_set(origin_detail(), -ENAMETOOLONG, "an S3 key has at most %d bytes", MOST_KEY);
    return 0;
}

struct first_keys {
    bool marker, others;
};

static int note_keys(void *context, const struct listing *page)
{
    struct first_keys *keys = context;

    for (size_t i = 0; i < page->count; i++)
        *(*page->items[i].name ? &keys->others : &keys->marker) = true;
    return keys->others;
}

/* With BUCKET_FIRST, `others` is not looked for behind a marker. */
static int look_into(struct s3 *s3, const char *path, enum bucket_depth depth,
                     struct first_keys *keys)
{
    auto_free char *key = key_of(s3, path, true);

    *keys = (struct first_keys){0};
    int rc = check_key(key) ? 0 : bucket_list(&s3->bucket, key, depth, note_keys, keys);
    return rc < 0 ? rc : keys->marker || keys->others || !*path ? 0 : -ENOENT;
}

static int find_directory(struct s3 *s3, const char *path)
{
    struct first_keys keys;

    return *path ? look_into(s3, path, BUCKET_FIRST, &keys) : 0;
}

static int check_parent(struct s3 *s3, const char *path)
{
    auto_free char *parent = web_parent(path);

    return find_directory(s3, parent);
}

static int head_file(struct s3 *s3, const char *path, struct object *object)
{
    auto_free char *key = key_of(s3, path, false);

    return !*path || check_key(key) ? -ENOENT : bucket_head(&s3->bucket, key, object);
}

/* A directory without a marker leaves object->reply empty. */
static int head_directory(struct s3 *s3, const char *path, struct object *object)
{
    auto_free char *key = key_of(s3, path, true);
    struct first_keys keys;
    int rc = look_into(s3, path, BUCKET_FIRST, &keys);

    if (rc)
        return rc;
    /* A stand-in need not come first. */
    if ((keys.marker || (*key && *s3->bucket.stand_in)) &&
        (rc = bucket_head(&s3->bucket, key, object)) != -ENOENT)
        return rc;
    object_clear(object);
    object->st = web_stat(S_IFDIR);
    return 0;
}

static int head_any(struct s3 *s3, const char *path, struct object *object)
{
    int rc = head_file(s3, path, object);

    return rc == -ENOENT ? head_directory(s3, path, object) : rc;
}

static int s3_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    auto_object struct object object = {0};
    int rc = head_any((struct s3 *)origin, path, &object);

    if (!rc)
        *st = object.st;
    return rc;
}

static int s3_read(struct origin *origin, const char *path, const struct version *version,
                   uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    struct s3 *s3 = (struct s3 *)origin;
    auto_free char *key = key_of(s3, path, false);

    return bucket_read(&s3->bucket, key, version, offset, size, sink, context);
}

static int s3_readlink(struct origin *origin, const char *path, char **target)
{
    struct origin_stat st;
    int rc = s3_stat(origin, path, &st);

    if (rc)
        return rc;
    if (!S_ISLNK(st.version.mode) || st.version.size >= PATH_MAX)
        return -EINVAL;
    auto_free char *text = must(calloc(1, st.version.size + 1));
    rc = s3_read(origin, path, &st.version, 0, st.version.size, origin_fill,
                 &(struct origin_window){text});
    if (!rc)
        *target = TAKE(text);
    return rc;
}

struct names {
    origin_name_fn *each;
    void *context;
    struct map seen; /* NAME comes before NAME/, so where both exist the file wins, as in stat */
    bool any;
};

static int give_page(void *context, const struct listing *page)
{
    struct names *names = context;

    names->any |= page->count > 0;
    return listing_give(page, &names->seen, false, names->each, names->context);
}

static int s3_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    struct s3 *s3 = (struct s3 *)origin;
    auto_free char *key = key_of(s3, path, true);
    struct names names = {each, context};
    int rc = bucket_list(&s3->bucket, key, BUCKET_CHILDREN, give_page, &names);

    map_clear(&names.seen);
    return rc ?: names.any || !*path ? 0 : -ENOENT;
}

static void apply(const struct origin_attrs *attrs, struct version *version)
{
    if (attrs->set & ORIGIN_SET_MODE)
        version->mode =
            (version->mode & S_IFMT) | (attrs->mode & (S_ISDIR(version->mode) ? 07777 : 01777));
    if (attrs->set & ORIGIN_SET_MTIME)
        version->mtime = attrs->mtime;
}

static struct origin_stat describe_new(const struct origin_attrs *attrs, uint32_t type)
{
    struct origin_stat st = web_stat(type);

    st.ctime = st.version.mtime = clock_wall();
    if (S_ISLNK(type))
        st.version.mode |= 0777;
    apply(attrs, &st.version);
    return st;
}

/* With `exclusive`, -EEXIST if there is one. */
static int put_marker(struct s3 *s3, const char *path, const struct version *version,
                      bool exclusive)
{
    auto_free char *key = key_of(s3, path, true);
    struct upload upload = {key, *version, &(struct origin_source){0}, .guarded = exclusive,
                            .unseen = exclusive && *s3->bucket.stand_in};
    int rc = check_key(key) ?: upload_object(&s3->bucket, &upload);

    return rc == -ESTALE ? -EEXIST : rc;
}

/* A directory without a marker would vanish with its last key, so it gets one first. */
static int keep_parent(struct s3 *s3, const char *path)
{
    auto_free char *parent = web_parent(path);
    struct first_keys keys;
    int rc = *parent ? look_into(s3, parent, BUCKET_FIRST, &keys) : 0;

    if (rc || !*parent || keys.marker)
        return rc;
    struct origin_stat st = web_stat(S_IFDIR);
    rc = put_marker(s3, parent, &st.version, true);
    /* Removing must work in a full bucket, and for those who may only delete. */
    return rc == -EEXIST || origin_lasting(rc) ? 0 : rc;
}

static int s3_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                    struct origin_stat *st)
{
    struct s3 *s3 = (struct s3 *)origin;
    struct origin_stat made = describe_new(attrs, S_IFDIR), there;
    auto_free char *marker = key_of(s3, path, true);
    const int64_t began = clock_now();
    int rc = s3_stat(origin, path, &there);

    if (rc != -ENOENT)
        return rc ?: -EEXIST;
    rc = check_parent(s3, path) ?: put_marker(s3, path, &made.version, true);
    if (rc)
        return rc;
    subdirs_note_empty(s3->subdirs, marker, began);
    *st = made;
    return 0;
}

static int read_target(void *context, void *buffer, size_t size, uint64_t offset)
{
    memcpy(buffer, (const char *)context + offset, size);
    return 0;
}

/* A new file needs its directory, and must not hide one. */
static int check_place(struct s3 *s3, const struct origin_put *put, const char *key)
{
    struct subdirs_answer known = {0};
    int rc = put->since ? subdirs_ask(s3->subdirs, key, put->since, &known) : 0;

    if (!rc && !known.no_directory && (rc = find_directory(s3, put->path)) != -ENOENT)
        return rc ?: -ESTALE;
    return rc && rc != -ENOENT ? rc : known.has_parent ? 0 : check_parent(s3, put->path);
}

/* Once a mount has shown that it makes many files. A refusal ends the testing, and no more. */
static int test_conditions(struct s3 *s3, struct origin_put *put)
{
    auto_free char *scratch = key_of(s3, put->temporary, false);

    if (s3->bucket.conditions != CONDITIONS_UNKNOWN || ++s3->new_files != FILES_BEFORE_TEST + 1)
        return 0;
    int rc = upload_test_conditions(&s3->bucket, scratch);
    if (!rc || (origin_lasting(rc) && rc != -EKEYEXPIRED))
        return 0;
    s3->new_files = 0;
    put->litter = true;
    return -EIO;
}

static int s3_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    struct s3 *s3 = (struct s3 *)origin;
    auto_free char *key = key_of(s3, put->path, false);
    auto_object struct object there = {0};
    uint32_t type = put->attrs.mode & S_IFMT;

    put->litter = false;
    if (put->link || (!S_ISREG(type) && !S_ISLNK(type)))
        return why_set(origin_detail(), -EOPNOTSUPP, "S3 holds no hard links or special files");
    int rc = check_key(key) ?: put->replaces ? head_file(s3, put->path, &there) : -ENOENT;
    bool taken = !rc;
    if (rc == -ENOENT)
        rc = check_place(s3, put, key) ?: test_conditions(s3, put);
    else if (taken)
        rc = web_may_replace(put, &there.st.version);
    if (rc)
        return rc;

    struct origin_stat made = describe_new(&put->attrs, type);
    struct origin_source source = put->source;
    if (S_ISLNK(type))
        source = (struct origin_source){strlen(put->target), read_target,
                                        .context = (void *)put->target};
    struct upload upload = {key,
                            made.version,
                            &source,
                            .guarded = true,
                            .replaces = taken ? &there : NULL,
                            .unseen = !put->replaces,
                            .publishing = put->publishing,
                            .context = put->context};
    if ((rc = upload_object(&s3->bucket, &upload)))
        return rc;
    made.version = upload.version;
    *st = made;
    return 0;
}

/* Deletes `from` only if it still is what was copied: a copy cannot be tied to a version, since
 * libcurl 7.88 cannot sign x-amz-copy-source-if-match. */
static int move_object(struct s3 *s3, const char *from, const struct object *object, const char *to,
                       const struct object *replaces)
{
    auto_object struct object now = {0};
    struct upload copy = {to, object->st.version, .copy_of = object, .guarded = true,
                          .replaces = replaces};
    int rc = check_key(to) ?: upload_copy(&s3->bucket, from, &copy);

    if (rc)
        return rc == -ESTALE ? -EEXIST : rc;
    rc = bucket_head(&s3->bucket, from, &now);
    if (!rc && !version_same(&object->st.version, &now.st.version))
        return why_set(origin_detail(), -EAGAIN, "%s changed while it was being moved", from);
    return rc == -ENOENT ? 0 : web_half_done(rc ?: bucket_delete(&s3->bucket, from, &now));
}

static int rename_file(struct s3 *s3, const char *from, const char *to,
                       const struct version *replaces)
{
    auto_free char *old = key_of(s3, from, false), *new = key_of(s3, to, false);
    auto_object struct object object = {0}, there = {0};
    int rc = head_file(s3, from, &object) ?: check_parent(s3, to);

    if (rc)
        return rc;
    if ((rc = find_directory(s3, to)) != -ENOENT)
        return rc ?: -EEXIST;
    if ((rc = keep_parent(s3, from)))
        return rc;
    rc = head_file(s3, to, &there);
    if (rc != -ENOENT && (rc || !replaces || !version_same(replaces, &there.st.version)))
        return rc ?: -EEXIST;
    return move_object(s3, old, &object, new, rc ? NULL : &there);
}

struct tree_move {
    struct s3 *s3;
    const char *from, *to; /* prefixes */
    const struct listing *page;
    atomic_bool begun;
};

static int move_child(void *context, size_t index)
{
    struct tree_move *move = context;
    const char *name = move->page->items[index].name;
    auto_free char *from = text_format("%s%s", move->from, name);
    auto_free char *to = text_format("%s%s", move->to, name);
    auto_object struct object object = {0}, there = {0};
    struct bucket *bucket = &move->s3->bucket;

    /* The top marker goes last, so that a repeated call still finds the directory. */
    if (!*name)
        return 0;
    if (!listing_key_ok(name))
        return why_set(origin_detail(), -EINVAL, "the key %s is no path, and cannot be moved",
                       from);
    int rc = bucket_head(bucket, from, &object);
    if (rc)
        return rc == -ENOENT ? 0 : rc;
    rc = bucket_head(bucket, to, &there);
    if (!rc && *path_name(to) && !version_same(&object.st.version, &there.st.version))
        return why_set(origin_detail(), -ENOTEMPTY, "%s is in the way", to);
    if (rc && rc != -ENOENT)
        return rc;
    rc = move_object(move->s3, from, &object, to, rc ? NULL : &there);
    if (!rc)
        move->begun = true;
    return rc;
}

static int move_page(void *context, const struct listing *page)
{
    struct tree_move *move = context;

    move->page = page;
    return parallel_run(page->count, move_child, move);
}

static int rename_directory(struct s3 *s3, const char *from, const char *to)
{
    auto_free char *old = key_of(s3, from, true), *new = key_of(s3, to, true);
    auto_object struct object top = {0}, file = {0};
    struct tree_move move = {s3, old, new};
    int rc = head_directory(s3, from, &top) ?: check_parent(s3, to);

    if (rc)
        return rc;
    if ((rc = head_file(s3, to, &file)) != -ENOENT)
        return rc ?: -EEXIST;
    rc = keep_parent(s3, from) ?: bucket_list(&s3->bucket, old, BUCKET_ALL, move_page, &move);
    if (!rc && top.reply.status) {
        rc = put_marker(s3, to, &top.st.version, false);
        rc = rc ?: web_half_done(bucket_delete(&s3->bucket, old, NULL));
    }
    return move.begun ? web_half_done(rc) : rc;
}

static int s3_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                     const struct version *replaces, struct origin_stat *st)
{
    struct s3 *s3 = (struct s3 *)origin;
    int rc = S_ISDIR(type) ? rename_directory(s3, from, to) : rename_file(s3, from, to, replaces);

    return rc ?: web_half_done(s3_stat(origin, to, st));
}

static int s3_remove(struct origin *origin, const char *path, uint32_t type,
                     const struct version *seen)
{
    struct s3 *s3 = (struct s3 *)origin;
    auto_free char *key = key_of(s3, path, S_ISDIR(type));
    auto_object struct object object = {0};
    struct first_keys keys = {0};
    int rc =
        S_ISDIR(type) ? look_into(s3, path, BUCKET_CHILDREN, &keys) : head_file(s3, path, &object);

    if (rc || keys.others)
        return rc ?: -ENOTEMPTY;
    if (seen && !version_same(seen, &object.st.version))
        return -ESTALE;
    return keep_parent(s3, path) ?: bucket_delete(&s3->bucket, key, seen ? &object : NULL);
}

static int s3_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                      struct origin_stat *st)
{
    struct s3 *s3 = (struct s3 *)origin;
    auto_free char *key = key_of(s3, path, false);
    auto_object struct object object = {0};
    auto_free char *marker = key_of(s3, path, true);
    int rc = S_ISDIR(attrs->mode) && *path ? bucket_head(&s3->bucket, marker, &object) : -ENOENT;

    if (rc == -ENOENT)
        rc = head_any(s3, path, &object);
    if (rc)
        return rc;
    struct origin_stat wanted = object.st;
    apply(attrs, &wanted.version);
    if (wanted.version.mode == object.st.version.mode &&
        wanted.version.mtime == object.st.version.mtime)
        rc = 0;
    else if (!S_ISDIR(wanted.version.mode))
        rc = upload_copy(&s3->bucket, key,
                         &(struct upload){key, wanted.version, .copy_of = &object});
    else if (*path || *s3->prefix)
        rc = put_marker(s3, path, &wanted.version, false);
    else if (wanted.version.mode != object.st.version.mode)
        rc = why_set(origin_detail(), -EOPNOTSUPP, "the top of a bucket has no place for a mode");
    else
        wanted = object.st;
    if (!rc)
        *st = wanted;
    return rc;
}

static int s3_abandon(struct origin *origin, const char *path, const char *temporary)
{
    struct s3 *s3 = (struct s3 *)origin;
    auto_free char *key = key_of(s3, path, false);

    return upload_abandon(&s3->bucket, key);
}

static void s3_close(struct origin *origin)
{
    struct s3 *s3 = (struct s3 *)origin;

    subdirs_free(s3->subdirs);
    bucket_clear(&s3->bucket);
    keys_close(s3->keys);
    free(s3->prefix);
    web_close(origin);
}

static int set_prefix(struct s3 *s3, const char *text, struct why *why)
{
    text += strspn(text, "/");
    int size = (int)strlen(text);
    while (size && text[size - 1] == '/')
        size--;
    s3->prefix = text_format("%.*s%s", size, text, size ? "/" : "");
    if (size && (check_key(s3->prefix) || !listing_key_ok(s3->prefix)))
        return why_set(why, -EINVAL, "the prefix must be a path in UTF-8, without //, . or ..");
    /* The name holds the server, so that a state is never flushed to another's bucket. */
    const char *endpoint = s3->bucket.endpoint;
    s3->web.origin.name = text_format("s3://%s%s%.*s%s%s", s3->bucket.name, size ? "/" : "", size,
                                      text, endpoint ? ENDPOINT : "", endpoint ?: "");
    return 0;
}

int s3_open(const char *place, const struct origin_options *options, struct traffic *traffic,
            struct origin **origin, struct why *why)
{
    static const struct origin_ops ops = {.stat = s3_stat,
                                          .readlink = s3_readlink,
                                          .list = s3_list,
                                          .read = s3_read,
                                          .statfs = web_no_statfs,
                                          .mkdir = s3_mkdir,
                                          .put = s3_put,
                                          .rename = s3_rename,
                                          .remove = s3_remove,
                                          .setattr = s3_setattr,
                                          .abandon = s3_abandon,
                                          .close = s3_close};
    struct s3 *s3 = NEW(struct s3);
    const char *endpoint = strstr(place, ENDPOINT);
    auto_free char *path =
        must(strndup(place, endpoint ? (size_t)(endpoint - place) : strlen(place)));

    s3->web.origin = (struct origin){
        &ops, ORIGIN_WRITE | ORIGIN_SYMLINKS | ORIGIN_MODES | ORIGIN_MTIMES, .traffic = traffic};
    s3->subdirs = subdirs_new(&s3->bucket);
    int rc = client_open(NULL, options, traffic, &s3->web.client, why) ?: hash_load(why);
    rc = rc ?: keys_open(options, &s3->keys, why);
    rc = rc
             ?: bucket_init(&s3->bucket, path, endpoint ? endpoint + strlen(ENDPOINT) : NULL,
                            s3->keys, s3->web.client, traffic, why);
    rc = rc ?: set_prefix(s3, strchrnul(path, '/'), why);
    rc = rc ?: bucket_find(&s3->bucket, s3->prefix);
    return web_started(&s3->web, rc, origin, why);
}
