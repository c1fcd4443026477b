#include "tests/sim/shown.h"

#include <stdio.h>

#include "origin/pack/pack.h"

#define MOST_MEMBERS 1024
#define MOST_TOPS 32

struct members {
    struct stored all[MOST_MEMBERS];
    unsigned count;
};

static struct members shown;
static struct top {
    char *path;
    struct pack_view *view;
} tops[MOST_TOPS];

static int plain_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    const struct object *object = store_find(path);

    if (object)
        *st = (struct origin_stat){object->version, (int64_t)object->version.stamp};
    return object ? 0 : -ENOENT;
}

static int plain_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    int rc = store_find(path) ? 0 : -ENOENT;

    for (const struct stored *at = NULL; !rc && (at = store_next(path, at));)
        if (is_child(at->path, path))
            rc = each(context, path_name(at->path), at->object->version.mode & S_IFMT, NULL);
    return rc;
}

static int plain_read(struct origin *origin, const char *path, const struct version *version,
                      uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    const struct object *object = store_find(path);

    return object ? sink(context, object->bytes + offset, size, offset) : -ENOENT;
}

static struct top *top_at(const char *path)
{
    static const struct origin_ops ops = {plain_stat, .list = plain_list, .read = plain_read};
    static struct origin plain = {&ops};
    static struct pack_store *store;
    struct top *top = tops;

    plain.can = setup.can;
    store = store ?: pack_store_new(&plain, 4 * MIB, false);
    while (top->path && strcmp(top->path, path))
        REQUIRE(++top < tops + MOST_TOPS, "setup", "too many directories hold packs");
    if (!top->path)
        *top = (struct top){must(strdup(path)), pack_view_new(store, path)};
    return top;
}

static struct object *find_in(const struct members *members, const char *path)
{
    for (unsigned i = 0; i < members->count; i++)
        if (!strcmp(members->all[i].path, path))
            return members->all[i].object;
    return NULL;
}

static struct object *with_id(const struct members *members, uint64_t id)
{
    for (unsigned i = 0; i < members->count; i++)
        if (members->all[i].object && members->all[i].object->version.id == id)
            return members->all[i].object;
    return NULL;
}

struct walk {
    const struct top *top;
    const char *dir;
    struct members *found;
};

static int take_bytes(void *object, const void *bytes, size_t size, uint64_t offset)
{
    memcpy(((struct object *)object)->bytes + offset, bytes, size);
    return 0;
}

static int load(const struct walk *walk, const char *path, const struct pack_entry *entry,
                struct object *object)
{
    const struct version *version = &entry->st.version;

    object_resize(object, version->size);
    if (S_ISLNK(version->mode))
        return pack_readlink(walk->top->view, path, &object->bytes);
    return S_ISREG(version->mode)
               ? pack_read(walk->top->view, entry, 0, version->size, take_bytes, object)
               : 0;
}

static int add_member(void *context, const char *name, const struct pack_entry *entry)
{
    const struct walk *walk = context;
    const uint64_t id = entry->st.version.id;
    auto_free char *inside = path_join(walk->dir, name), *path = path_join(walk->top->path, inside);
    struct object *object = with_id(walk->found, id) ?: with_id(&shown, id);
    int rc = 0;

    if (!object || S_ISDIR(entry->st.version.mode))
        rc = load(walk, inside, entry, object = object_new(entry->st.version.mode));
    object->version = entry->st.version;
    REQUIRE(walk->found->count < MOST_MEMBERS, "9 (idle)", "the packs fill up with names");
    struct stored *stored = &walk->found->all[walk->found->count++];
    snprintf(stored->path, sizeof stored->path, "%s", path);
    stored->object = object;
    if (rc || !S_ISDIR(object->version.mode))
        return rc;
    return pack_list(walk->top->view, inside, add_member,
                     &(struct walk){walk->top, inside, walk->found});
}

static void find_members(const struct top *top, struct members *found)
{
    int rc = pack_view_refresh(top->view, NULL, NULL)
                 ?: pack_list(top->view, "", add_member, &(struct walk){top, "", found});

    REQUIRE(!rc || rc == -ENOENT, "3 (whole)", "the packs in %s cannot be read: %s", top->path,
            *origin_detail()->text ? origin_detail()->text : strerror(-rc));
}

/* All that one pack brings is there at the same instant, so its files count before its removals. */
void shown_review(const char *archive)
{
    static struct members before, now;
    auto_free char *dir = must(strndup(archive, path_name(archive) - archive - 1));

    threads_stand_still = true;
    top_at(dir);
    now.count = 0;
    for (const struct top *top = tops; top->path; top++)
        find_members(top, &now);
    threads_stand_still = false;
    before = shown;
    shown = now;
    for (const struct stored *at = now.all; at < now.all + now.count; at++) {
        const struct object *earlier = find_in(&before, at->path);
        if (store_find(at->path) || (earlier && earlier->version.id == at->object->version.id))
            continue;
        tally->rare[with_id(&before, at->object->version.id) ? RARE_member_moved
                    : earlier                                ? RARE_member_replaced
                                                             : RARE_rule_pack]++;
        watch_arrival(at->path, at->object);
    }
    for (const struct stored *at = before.all; at < before.all + before.count; at++) {
        if (with_id(&now, at->object->version.id))
            continue;
        tally->rare[store_find(at->path) ? RARE_member_covered : RARE_member_removed]++;
        watch_loss(at->path, at->object, shown_find(at->path));
    }
}

struct object *shown_find(const char *path)
{
    return store_find(path) ?: find_in(&shown, path);
}

const struct stored *shown_next(const char *top, const struct stored *after)
{
    const struct stored *end = shown.all + shown.count;

    if (after < shown.all || after >= end) {
        while ((after = store_next(top, after)))
            if (!pack_is_name(path_name(after->path)))
                return after;
    }
    for (const struct stored *at = after ? after + 1 : shown.all; at < end; at++)
        if (path_within(at->path, top) && strcmp(at->path, top) && !store_find(at->path))
            return at;
    return NULL;
}
