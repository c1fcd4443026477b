#include "origin/cached/key.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

#include "origin/inputs/inputs.h"
#include "origin/pack/pack.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

/* Times may be whole seconds, and a write moves them before it has changed the bytes. */
#define SETTLING (2 * SECOND)
/* Reproducible builds and images give every version of a file one time, in 1970 or 1980. */
#define FIRST_REAL_TIME (INT64_C(347155200) * SECOND)
#define ALWAYS INT64_MIN

static uint64_t groups_hash(uint32_t first, const uint32_t *groups, int count)
{
    uint64_t sum = text_hash(0, &first, sizeof first);

    for (int i = 0; i < count; i++)
        if (groups[i] != first)
            sum += text_hash(0, &groups[i], sizeof *groups);
    return sum;
}

static uint64_t reader_groups(void)
{
    if (origin_user)
        return groups_hash(origin_user->gid, origin_user->groups, (int)origin_user->group_count);
    int count = getgroups(0, NULL);
    auto_free gid_t *groups = must(calloc(count + 1, sizeof *groups));
    return groups_hash(getegid(), groups, getgroups(count, groups));
}

/* Nobody is given what another has fetched. Groups count only where the kernel cannot check them,
 * since some batch systems give each job a group of its own. */
static char *key_text(const char *place, const struct version *version, bool by_groups)
{
    return text_format("%u %" PRIx64 " %" PRIx64 " %" PRId64 " %" PRIx64 " %o %s",
                       origin_user ? origin_user->uid : geteuid(), by_groups ? reader_groups() : 0,
                       version->id, version->mtime, version->stamp, version->mode, place);
}

/* That of the ETag which nginx makes of a file's mtime and size. */
static uint64_t derived_stamp(const struct version *version)
{
    char etag[40];
    int64_t seconds = version->mtime == ORIGIN_NO_TIME ? 0 : version->mtime / SECOND;

    return text_hash(0, etag,
                     snprintf(etag, sizeof etag, "%" PRIx64 "-%" PRIx64, seconds, version->size));
}

static bool has_validator(const struct version *version)
{
    bool has_time = version->mtime != ORIGIN_NO_TIME && version->mtime >= FIRST_REAL_TIME;

    return has_time || (version->stamp && version->stamp != derived_stamp(version));
}

/* A checksum outranks the time of the manifest that gives it. */
static struct key input_key(const struct input_identity *input, struct version version)
{
    if (!input->text || !has_validator(&version))
        return (struct key){0};
    int64_t changed = input->file ? input->ctime : version.mtime;
    if (input->checksummed)
        version.mtime = 0;
    return (struct key){key_text(input->text, &version, input->file),
                        input->checksummed ? ALWAYS : clock_after(changed, SETTLING)};
}

struct key key_of(struct origin *origin, bool has_inputs, const char *path,
                  const struct version *version)
{
    struct input_identity input;

    if (!version || !S_ISREG(version->mode) || !version->size ||
        version->mtime == VERSION_GROWING || version->id == VERSION_ANY_ID)
        return (struct key){0};
    if (has_inputs && inputs_identify(origin, path, &input)) {
        auto_free char *text = input.text;
        return input_key(&input, *version);
    }
    if (version->id ? !version->stamp : !has_validator(version))
        return (struct key){0};

    /* With an id the stamp is the ctime, which every change of permissions moves too. */
    auto_free char *place = text_format("%s/%s", origin->name, path);
    bool archive = pack_is_name(path_name(path));
    bool strong = !version->id && version->stamp && !(origin->can & ORIGIN_WEAK_STAMPS);
    int64_t changed = version->id ? (int64_t)version->stamp : version->mtime;
    return (struct key){key_text(place, version, origin->can & ORIGIN_OPAQUE_ACLS),
                        strong || archive ? ALWAYS : clock_after(changed, SETTLING), !version->id,
                        archive, version->stamp ? 0 : derived_stamp(version)};
}
