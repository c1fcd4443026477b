/* ACLs. The kernel checks POSIX ones; the stage keeps them, and passes them on to new entries as
 * the origin will. The three entries that a mode mirrors are taken from the mode whenever an ACL is
 * read, so a chmod need not know it.
 */
#include <endian.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <string.h>

#include "stage/inode/internal.h"

/* This is the stored format of BLOB_ACLS. The packed ACLs follow it. */
struct stored_acls {
    uint64_t stamp; /* of the version that they belong to, or 0 */
    int64_t time;   /* by the wall clock, when the origin was asked */
    uint32_t umasked, unused;
};

struct acl {
    struct posix_acl_xattr_header header;
    struct posix_acl_xattr_entry entries[];
};

static size_t count_of(size_t size)
{
    return (size - sizeof(struct acl)) / sizeof(struct posix_acl_xattr_entry);
}

static bool well_formed(const struct xattr *xattr)
{
    return xattr->size > sizeof(struct acl) &&
           (xattr->size - sizeof(struct acl)) % sizeof(struct posix_acl_xattr_entry) == 0;
}

/* A value is not aligned. */
static struct acl *copy_of(const struct xattr *xattr)
{
    return memcpy(must(malloc(xattr->size)), xattr->value, xattr->size);
}

/* The entry that the mode's three bits at `shift` mirror, or NULL. */
static struct posix_acl_xattr_entry *mirrored(struct acl *acl, size_t size, int shift)
{
    struct posix_acl_xattr_entry *found = NULL;
    int wanted = shift == 6 ? ACL_USER_OBJ : shift ? ACL_GROUP_OBJ : ACL_OTHER;

    for (size_t i = 0; i < count_of(size); i++) {
        int tag = le16toh(acl->entries[i].e_tag);
        if (tag == ACL_MASK && wanted == ACL_GROUP_OBJ)
            return &acl->entries[i];
        found = tag == wanted ? &acl->entries[i] : found;
    }
    return found;
}

static uint32_t permissions_of(const struct xattr *xattr)
{
    auto_free struct acl *acl = copy_of(xattr);
    uint32_t bits = 0;

    for (int shift = 0; shift <= 6; shift += 3) {
        const struct posix_acl_xattr_entry *entry = mirrored(acl, xattr->size, shift);
        bits |= entry ? (le16toh(entry->e_perm) & S_IRWXO) << shift : 0;
    }
    return bits;
}

static bool says_more_than_a_mode(const struct xattr *xattr)
{
    return count_of(xattr->size) > 3;
}

static void append_with_mode(struct origin_xattrs *all, const struct xattr *xattr, uint32_t mode)
{
    auto_free struct acl *acl = copy_of(xattr);

    for (int shift = 0; shift <= 6; shift += 3) {
        struct posix_acl_xattr_entry *entry = mirrored(acl, xattr->size, shift);
        if (entry)
            entry->e_perm = htole16(mode >> shift & S_IRWXO);
    }
    xattr_append(all, &(struct xattr){ACL_ACCESS, (const char *)acl, xattr->size});
}

static struct stored_acls *load(struct cache *cache, uint64_t ino, struct origin_xattrs *all)
{
    size_t size = 0;
    auto_free struct stored_acls *stored = blob_get(cache, BLOB_ACLS, ino, &size);

    *all = (struct origin_xattrs){0};
    if (size < sizeof *stored)
        return NULL;
    *all = (struct origin_xattrs){(char *)(stored + 1), size - sizeof *stored};
    return TAKE(stored);
}

static void store(struct cache *cache, uint64_t ino, struct stored_acls head,
                  const struct origin_xattrs *all)
{
    auto_free char *bytes = must(malloc(sizeof head + all->size));

    memcpy(mempcpy(bytes, &head, sizeof head), all->bytes ?: "", all->size);
    blob_put(cache, BLOB_ACLS, ino, bytes, sizeof head + all->size);
}

bool acls_known(const struct core *core, const struct entry *entry, int64_t since)
{
    struct origin_xattrs all;

    if (!core->acls || S_ISLNK(entry->mode) || entry->flags & ENTRY_NEW_ACLS ||
        !entry_is_there(core->cache, entry->ino))
        return true;
    auto_free struct stored_acls *stored = load(core->cache, entry->ino, &all);
    if (!stored)
        return false;
    int64_t asked = clock_now() - (clock_wall() - stored->time), stamp = (int64_t)stored->stamp;
    bool trusted = stamp % SECOND || stored->time - stamp > UNSETTLED_SPAN;
    return asked >= since || (stamp && stored->stamp == entry->seen.stamp && trusted);
}

struct acls acls_of(struct cache *cache, const struct entry *entry)
{
    struct origin_xattrs all;
    auto_free struct stored_acls *stored = load(cache, entry->ino, &all);
    struct acls acls = {.stored = stored, .umasked = stored ? stored->umasked : 0};

    for (struct xattr each = {0}; xattr_next(&all, &each);) {
        bool access = !strcmp(each.name, ACL_ACCESS);
        acls.opaque |= !strcmp(each.name, ACL_OPAQUE);
        if (!well_formed(&each))
            continue;
        acls.inherited |= !access;
        if (access)
            append_with_mode(&acls.posix, &each, entry->mode);
        else
            xattr_append(&acls.posix, &each);
    }
    return acls;
}

void acls_learn(struct cache *cache, const struct entry *entry, const struct origin_xattrs *all,
                uint64_t stamp, int64_t time)
{
    if (!(entry->flags & ENTRY_NEW_ACLS))
        store(cache, entry->ino, (struct stored_acls){stamp, clock_wall() - (clock_now() - time)},
              all);
}

void acls_inherit(const struct core *core, const struct entry *parent, struct entry *entry,
                  uint32_t umask)
{
    struct origin_xattrs above = {0}, own = {0};
    struct stored_acls head = {.time = clock_wall()};
    struct xattr from;

    if (S_ISLNK(entry->mode))
        return;
    auto_free struct stored_acls *stored =
        core->acls ? load(core->cache, parent->ino, &above) : NULL;
    if (xattr_find(&above, ACL_DEFAULT, &from) && well_formed(&from)) {
        entry->mode &= ~ACCESSPERMS | permissions_of(&from);
        if (says_more_than_a_mode(&from))
            append_with_mode(&own, &from, entry->mode);
        if (S_ISDIR(entry->mode))
            xattr_append(&own, &from);
    } else {
        /* With the type it is never 0: an inherited ACL may take away what no umask has. */
        if (origin_can(core, ORIGIN_OPAQUE_ACLS))
            head.umasked = entry->mode & (S_IFMT | (umask & ACCESSPERMS));
        entry->mode &= ~(umask & ACCESSPERMS);
    }
    if (own.size || head.umasked || (core->acls && S_ISDIR(entry->mode)))
        store(core->cache, entry->ino, head, &own);
    free(own.bytes);
}

int acls_set(struct cache *cache, struct entry *entry, const struct xattr *xattr)
{
    bool access = !strcmp(xattr->name, ACL_ACCESS), removed = xattr->size <= sizeof(struct acl);
    struct origin_xattrs all, next = {0};

    if (!removed && !well_formed(xattr))
        return -EINVAL;
    auto_free struct stored_acls *stored = load(cache, entry->ino, &all);
    for (struct xattr each = {0}; xattr_next(&all, &each);)
        if (strcmp(each.name, xattr->name))
            xattr_append(&next, &each);
    if (!removed && access)
        entry_mode_set_here(entry, (entry->mode & ~ACCESSPERMS) | permissions_of(xattr));
    if (!removed && (!access || says_more_than_a_mode(xattr)))
        xattr_append(&next, xattr);
    int changed = next.size != all.size || (next.size && memcmp(next.bytes, all.bytes, all.size));
    store(cache, entry->ino, (struct stored_acls){stored ? stored->stamp : 0, clock_wall()}, &next);
    free(next.bytes);
    return changed;
}

void acls_mode_chosen(struct cache *cache, uint64_t ino)
{
    struct origin_xattrs all;
    auto_free struct stored_acls *stored = load(cache, ino, &all);

    if (stored && TAKE_AS(stored->umasked, 0))
        store(cache, ino, *stored, &all);
}

void acls_mode_inherited(struct inodes *inodes, struct entry *entry, uint32_t mode)
{
    const uint32_t differs = (entry->mode ^ mode) & (S_IRWXG | S_IRWXO);
    struct origin_xattrs all;
    auto_free struct stored_acls *stored = differs ? load(inodes->cache, entry->ino, &all) : NULL;

    if (stored && stored->umasked) {
        entry->mode ^= differs;
        kernel_drop_attributes(inodes, entry->ino);
    } else if (differs) {
        entry_attrs_changed(entry, ENTRY_NEW_MODE);
    }
}
