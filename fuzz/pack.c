/* Packs give errors that name them, or a tree of valid names whose files have their sizes.
 *
 * The input is up to four packs, parted by SEPARATOR. The first byte of each says what the rest is:
 * a whole archive, or an index that gets the right checksums here, so that the checks behind those
 * are reached. Its root follows the last ROOT_MARK.
 */
#include <sys/param.h>

#include "fuzz/fuzz.h"
#include "origin/pack/merge.h"
#include "util/text.h"

#define SEPARATOR "\nPACK"
#define ROOT_MARK "\nROOT"
#define PACKS_MOST 4
#define NAMES_MOST 300

enum {
    WHOLE = 1 << 0,
    BRANCHED = 1 << 1,
    MERGED = 1 << 2,
    BY_GUEST = 1 << 3
};

static struct {
    struct buffer bytes;
    uint32_t uid;
} packs[PACKS_MOST];
static size_t pack_count, names;

static size_t number_of(const char *path)
{
    return path[strlen("stagefs-fuzz-")] - '0';
}

static int stat_pack(struct origin *origin, const char *path, struct origin_stat *st)
{
    *st = (struct origin_stat){.version = {.mode = S_IFDIR | 01777, .uid = 1000}};
    if (!pack_is_name(path) || strchr(path, '/') || strlen(path) != strlen("stagefs-fuzz-0.tar") ||
        number_of(path) >= pack_count)
        return *path ? -ENOENT : 0;
    st->version = (struct version){.size = packs[number_of(path)].bytes.size,
                                   .mode = S_IFREG | 0644,
                                   .uid = packs[number_of(path)].uid};
    return 0;
}

static int list_packs(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    for (size_t i = 0; i < pack_count; i++) {
        auto_free char *name = text_format("stagefs-fuzz-%zu.tar", i);
        each(context, name, S_IFREG, NULL);
    }
    return 0;
}

static int read_pack(struct origin *origin, const char *path, const struct version *version,
                     uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    const struct buffer *bytes = &packs[number_of(path)].bytes;

    REQUIRE(offset <= bytes->size && size <= bytes->size - offset);
    return sink(context, bytes->bytes + offset, size, offset);
}

static void add_branches(struct buffer *index, const uint8_t *root, size_t size)
{
    auto_free struct block *block = block_parse(root, size, false);
    const size_t below = index->size;
    struct record first, branch;

    for (size_t i = 0; block && i < block->count; i++) {
        block_get(block, i, &branch);
        if (branch.size && branch.offset <= below && branch.size <= below - branch.offset)
            branch.sum = text_hash(0, index->bytes + branch.offset, branch.size);
        first = i ? first : branch;
        record_encode(index, &branch, i ? &first : NULL);
    }
}

static void add_pack(const uint8_t *bytes, size_t size)
{
    const unsigned kind = size ? *bytes++ : WHOLE;
    struct buffer *out = &packs[pack_count].bytes;

    size -= !!size;
    packs[pack_count++].uid = kind & BY_GUEST ? 1001 : 1000;
    if (kind & WHOLE) {
        buffer_add(out, bytes, size);
        return;
    }
    const uint8_t *root = bytes, *end = bytes + size;
    for (const uint8_t *mark; (mark = memmem(root, end - root, ROOT_MARK, strlen(ROOT_MARK)));)
        root = mark + strlen(ROOT_MARK);
    struct footer footer = {PACK_FORMAT,         pack_count + 1, .parts = 1,
                            .depth = pack_count, .moved = true,  .height = !!(kind & BRANCHED),
                            .root = root - bytes};
    buffer_add(out, bytes, root - bytes);
    if (kind & BRANCHED)
        add_branches(out, root, end - root);
    else
        buffer_add(out, root, end - root);
    footer.includes = out->size;
    footer.include_count = !!(kind & MERGED);
    if (kind & MERGED)
        buffer_add_word(out, 2);
    footer.size = out->size + FOOTER_SIZE;
    buffer_add(out, NULL, 1);
    footer.root_size = footer.includes - footer.root;
    footer.root_sum = text_hash(0, out->bytes + footer.root, footer.root_size);
    footer.include_sum = text_hash(0, out->bytes + footer.includes, --out->size - footer.includes);
    footer_encode(out, &footer);
    buffer_add(out, NULL, TAR_END);
}

static int count_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    REQUIRE(offset == *(uint64_t *)context);
    *(uint64_t *)context += size;
    return 0;
}

static void require_named(int rc)
{
    REQUIRE(rc != -EIO || strstr(origin_detail()->text, "stagefs-fuzz-"));
}

struct visit {
    struct pack_view *view;
    const char *path;
};

static int visit_name(void *context, const char *name, const struct pack_entry *entry)
{
    const struct visit *visit = context;
    const struct version *version = &entry->st.version;
    auto_free char *path = path_join(visit->path, name), *target = NULL;
    uint64_t size = 0;

    REQUIRE(*name && strlen(name) <= NAME_MAX && !strchr(name, '/'));
    REQUIRE(strcmp(name, ".") && strcmp(name, "..") && version->uid == entry->author);
    if (++names > NAMES_MOST)
        return -E2BIG;
    if (S_ISDIR(version->mode))
        return pack_list(visit->view, path, visit_name, &(struct visit){visit->view, path});
    if (S_ISLNK(version->mode)) {
        require_named(pack_readlink(visit->view, path, &target));
        return 0;
    }
    int rc = pack_read(visit->view, entry, 0, version->size, count_bytes, &size);
    require_named(rc);
    REQUIRE(S_ISREG(version->mode) && (rc < 0 || size == version->size));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static const struct origin_ops ops = {.stat = stat_pack, .list = list_packs, .read = read_pack};
    struct origin origin = {&ops, ORIGIN_OWNERS | ORIGIN_MODES};
    struct pack_store *store = pack_store_new(&origin, 0, false);
    struct pack_view *view = pack_view_new(store, "");
    struct merge merge = {0};

    log_set_level(LEVEL_ERROR);
    for (const uint8_t *end = bytes + size, *next; pack_count < PACKS_MOST; bytes = next) {
        next = memmem(bytes, end - bytes, SEPARATOR, strlen(SEPARATOR));
        add_pack(bytes, (next ?: end) - bytes);
        if (!next)
            break;
        next += strlen(SEPARATOR);
    }
    names = 0;
    REQUIRE(pack_view_refresh(view, NULL, NULL) == 0);
    require_named(pack_list(view, "", visit_name, &(struct visit){view, ""}));
    REQUIRE(batch_gather(view, 1000, 0, &merge.batch) == 0);
    require_named(pack_batch_rename(merge.batch, "d", "moved", NULL, NULL));
    require_named(pack_batch_remove(merge.batch, "f", NULL));
    require_named(merge_plan(&merge));
    merge_clear(&merge);
    pack_batch_free(merge.batch);
    pack_view_free(view);
    pack_store_free(store);
    for (; pack_count; pack_count--)
        free(TAKE_AS(packs[pack_count - 1].bytes, (struct buffer){0}).bytes);
    return 0;
}
