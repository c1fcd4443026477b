/* Which puts change the origin's own file, and what their outcome means for the next. */
#include <string.h>
#include <sys/param.h>

#include "stage/flush/in_place.h"

#define SET_ID (S_ISUID | S_ISGID)

/* The stored format of BLOB_PREFIX. */
struct prefix {
    struct version version; /* all zero until one has been delivered */
    uint64_t sum;           /* of its bytes */
};

static enum redo redo_of(struct cache *cache, uint64_t ino)
{
    auto_free unsigned char *redo = blob_get(cache, BLOB_REDO, ino, NULL);

    return redo ? *redo : 0;
}

/* A write takes set-id bits away, and a half-written program must not have them. */
static bool is_ordinary(const struct core *core, const struct entry *entry, const struct rule *rule)
{
    const uint32_t unfit = ENTRY_SPILLED | ENTRY_APPENDED | ENTRY_DIVERGED | ENTRY_SHED |
                           ENTRY_ARCHIVE | ENTRY_FIXED | ENTRY_EXCLUSIVE;

    return core->config.origin && core->config.origin->ops->edit &&
           !origin_can(core, ORIGIN_DISCARD) && S_ISREG(entry->mode) &&
           !((entry->mode | entry->seen.mode) & SET_ID) && !(entry->flags & unfit) &&
           source_is_plain(entry) && rule->kind != RULE_LOG && rule->kind != RULE_PACK &&
           (rule->kind != RULE_MARKER || rule->inplace);
}

/* Whether the origin's copy has what the body lacks, and may be written to. */
static bool copy_serves(struct cache *cache, const struct entry *entry, const struct rule *rule)
{
    const struct version *seen = &entry->seen;
    /* Another node may have just created it, and be about to write with no lock. */
    bool just_made = rule->inplace && !seen->size && seen->stamp == (uint64_t)seen->mtime;

    return seen->id && seen->id != VERSION_ANY_ID && entry->sent <= MIN(seen->size, entry->size) &&
           !just_made && !gap_next(cache, entry->ino, entry->sent, &(struct range){0}) &&
           redo_of(cache, entry->ino) != REDO_WHOLE && !source_has_base(cache, entry->ino);
}

/* Attributes are set first, and that must not open the old bytes to anybody. */
static bool lets_others_in(const struct entry *entry)
{
    const struct version *seen = &entry->seen;

    return entry->flags & ENTRY_NEW_ACLS ||
           (entry->flags & ENTRY_NEW_MODE && entry->mode & ~seen->mode & (S_IRWXG | S_IRWXO)) ||
           (entry->flags & ENTRY_NEW_OWNER && (entry->uid != seen->uid || entry->gid != seen->gid));
}

static bool may_update(const struct core *core, const struct entry *entry, const struct rule *rule)
{
    bool overwrites = entry->flags & ENTRY_REWRITTEN || entry->sent < entry->seen.size;
    /* An empty copy saves no bytes, and its readers would take the first ones for the whole file.
     */
    bool worth = entry->seen.size || rule->inplace;

    /* An edit waits for a lock, and a lock file is emptied by all who are about to lock it. */
    if (rule_locks_at_origin(core, rule))
        worth = entry->size;
    return worth && is_ordinary(core, entry, rule) && copy_serves(core->cache, entry, rule) &&
           !(overwrites && lets_others_in(entry));
}

bool spills_in_place(const struct core *core, const struct entry *entry, const struct place *place)
{
    struct rule rule = link_rule(core, entry, place);

    return rule.kind != RULE_HOLD && rule.kind != RULE_MARKER &&
           (rule_overwrites(core, &rule) || !(entry->flags & ENTRY_REWRITTEN)) &&
           may_update(core, entry, &rule);
}

/* Loads the sum of the bytes that the origin's copy has, if that is known. */
static bool load_prefix(struct cache *cache, const struct entry *entry, uint64_t *sum)
{
    size_t size = 0;
    auto_free struct prefix *prefix = blob_get(cache, BLOB_PREFIX, entry->ino, &size);

    if (size != sizeof *prefix || entry->sent != entry->seen.size ||
        !version_same_object(&prefix->version, &entry->seen))
        return false;
    *sum = prefix->sum;
    return true;
}

static enum edit_kind choose(const struct flush_op *op, const struct entry *entry,
                             struct in_place *in_place)
{
    const struct core *core = op->flusher->core;
    const struct intent *intent = &op->intent;

    if (intent->kind != STEP_PUT || intent_of_tree(intent) || name_hidden(intent->to.name) ||
        (intent->replaced && intent->replaced != entry->ino))
        return EDIT_NONE;
    struct rule rule = link_rule(core, entry, &intent->to);
    if (!intent->replaced)
        return rule.inplace && is_ordinary(core, entry, &rule) && entry->size && !entry->sent &&
                       !entry_is_there(core->cache, entry->ino) &&
                       entry_complete(core->cache, entry)
                   ? EDIT_CREATE
                   : EDIT_NONE;
    in_place->same_inode = rule_locks_at_origin(core, &rule);
    if (!may_update(core, entry, &rule))
        return EDIT_NONE;
    in_place->sync_name = redo_of(core->cache, entry->ino) == REDO_NAME;
    in_place->unproven = (in_place->tallied || !in_place->listed) &&
                         !changes_listed(core->cache, entry) &&
                         load_prefix(core->cache, entry, &in_place->prefix);
    return !(intent->taken & ENTRY_REWRITTEN) || in_place->unproven || rule_overwrites(core, &rule)
               ? EDIT_UPDATE
               : EDIT_NONE;
}

static void add_range(struct in_place *in_place, struct range range)
{
    size_t count = in_place->range_count++;

    if (powerof2(count))
        in_place->ranges = must(reallocarray(in_place->ranges, 2 * count + 1, sizeof range));
    in_place->ranges[count] = range;
}

static void load_ranges(struct flush_op *op, uint64_t sent)
{
    for (struct range range = {0};
         changes_next_taken(op->flusher->cache, op->ino, range.end, &range) && range.start < sent;)
        add_range(op->in_place, (struct range){range.start, MIN(range.end, sent)});
    add_range(op->in_place, (struct range){sent, op->intent.bytes.end});
}

void in_place_prepare(struct flush_op *op, const struct entry *entry)
{
    struct cache *cache = op->flusher->cache;
    const bool rewritten = op->intent.taken & ENTRY_REWRITTEN;

    if (op->intent.kind == STEP_APPEND)
        return;
    struct in_place *in_place = op->in_place = NEW(struct in_place);
    in_place->listed = !rewritten || !entry->sent || changes_listed(cache, entry) ||
                       source_has_base(cache, entry->ino);
    in_place->tallied = open_info(op->flusher->inodes, entry->ino).overwritten;
    in_place->kind = choose(op, entry, in_place);
    if (rewritten)
        changes_take(cache, entry, in_place->kind == EDIT_UPDATE && !in_place->unproven);
    load_ranges(op, entry->sent);
    in_place->record.keep = rewritten ? entry->sent : MIN(entry->seen.size, op->intent.bytes.end);
    if (in_place->tallied)
        blob_put(cache, BLOB_PREFIX, entry->ino, &(struct prefix){0}, sizeof(struct prefix));
    if (in_place->tallied || in_place->unproven)
        snapshot_keep_tally(op->snapshot);
}

static bool record_sound(const struct progress_record *record, size_t size)
{
    const size_t head = offsetof(struct progress_record, sums);

    return size >= head && record->count <= MOST_SUMS &&
           size == head + record->count * sizeof(uint64_t);
}

bool in_place_record_sound(struct cache *cache, uint64_t ino)
{
    size_t size = 0;
    auto_free struct progress_record *record = blob_get(cache, BLOB_PROGRESS, ino, &size);

    return !record || record_sound(record, size);
}

/* Whether the body still has all that an interrupted rewrite was adding to the origin's copy. */
static bool has_rewritten_tail(const struct flush_op *op, const struct entry *entry)
{
    const struct intent *intent = &op->intent;

    return intent->kind == STEP_PUT && intent->published == PROGRESS_IN_PLACE &&
           (entry->flags & (ENTRY_BODY | ENTRY_REWRITTEN)) == ENTRY_BODY &&
           entry->size >= intent->bytes.end &&
           !gap_next(op->flusher->cache, entry->ino, intent->sent, &(struct range){0});
}

static int ensure_snapshot(struct flush_op *op, const struct entry *entry)
{
    if (op->snapshot)
        return 0;
    op->file = open_file_hold(op->flusher->inodes, entry);
    return snapshot_take(op->flusher, entry, MIN(op->intent.bytes.end, entry->size), false,
                         &op->snapshot);
}

int in_place_restore(struct flush_op *op, const struct entry *entry)
{
    size_t size = 0;
    auto_free struct progress_record *record =
        blob_get(op->flusher->cache, BLOB_PROGRESS, op->ino, &size);

    in_place_free(TAKE(op->in_place));
    if (!record)
        return has_rewritten_tail(op, entry) ? ensure_snapshot(op, entry) : 0;
    if (!record_sound(record, size))
        return -EUCLEAN;
    op->in_place = NEW(struct in_place);
    memcpy(&op->in_place->record, record, size);
    op->in_place->kind = record->kind;
    load_ranges(op, op->intent.sent);
    return ensure_snapshot(op, entry);
}

void in_place_free(struct in_place *in_place)
{
    if (!in_place)
        return;
    free(in_place->ranges);
    free(in_place->base_path);
    free(in_place);
}

/* Adds to the text of the conflict that the entry has just had. */
static void conflict_add_note(struct flusher *flusher, uint64_t ino, const char *note)
{
    const char *text;
    auto_free char *path = conflict_load(flusher->cache, ino, &text);

    if (!path)
        return;
    auto_free char *longer = text_format("%s; %s", text, note);
    json_array_remove(flusher->conflicts, json_array_size(flusher->conflicts) - 1);
    flusher->conflict_count--;
    flush_conflict(flusher, ino, path, longer);
}

/* What was written here is all that is left of the file. It goes beside the name, with holes for
 * the rest; but not while a handle could read those. */
static bool keep_remains(struct flusher *flusher, struct entry *entry)
{
    if (open_info(flusher->inodes, entry->ino).held ||
        contents_give_up_gaps(flusher->inodes, entry))
        return false;
    learn_all_gone(flusher->inodes, entry->ino);
    for (struct link link = {0}; link_next(flusher->cache, entry->ino, &link);)
        if (link.here && !strstr(link.place.name, CONFLICT_MARK)) {
            conflict_rename(flusher, entry->ino, &link.place);
            link = (struct link){0};
        }
    conflict_add_note(flusher, entry->ino,
                      "it has zeros for the parts that were not fetched, as the origin's copy with "
                      "those is gone");
    return true;
}

static void note_copy(struct flush_op *op, const struct entry *entry)
{
    struct cache *cache = op->flusher->cache;
    const struct in_place *in_place = op->in_place;
    const bool edited = in_place && in_place->kind && op->intent.published == PROGRESS_IN_PLACE;

    source_forget_base(cache, op->ino);
    sparse_learn(cache, entry, &op->st);
    if (!op->redo)
        blob_delete(cache, BLOB_REDO, op->ino);
    else if (!edited || in_place->kind == EDIT_CREATE)
        blob_put(cache, BLOB_REDO, op->ino, &(unsigned char){edited ? REDO_NAME : REDO_WHOLE}, 1);
    if (!in_place)
        return;
    if (in_place->digest)
        unsettled_note(cache, entry, in_place->digest);
    if (in_place->tallied && !op->redo && in_place->prefix)
        blob_put(cache, BLOB_PREFIX, op->ino, &(struct prefix){entry->seen, in_place->prefix},
                 sizeof(struct prefix));
    else if (!in_place->tallied && !op->again)
        blob_delete(cache, BLOB_PREFIX, op->ino);
    /* The origin has part of it, and the rest has to wait like any step that has failed. */
    if (edited && op->redo && op->error && op->error != -ECANCELED)
        op->outcome = OUTCOME_FAILED;
}

void in_place_complete(struct flush_op *op, struct entry *entry)
{
    struct flusher *flusher = op->flusher;
    const struct in_place *in_place = op->in_place;

    if (op->intent.kind != STEP_PUT || !S_ISREG(op->intent.type))
        return;
    if (op->outcome == OUTCOME_DONE) {
        note_copy(op, entry);
    } else if (!in_place || !in_place->base || !entry_load(flusher->inodes, op->ino, entry) ||
               !entry->names) {
        return;
    } else if (in_place->base == BASE_LOST) {
        op->outcome = keep_remains(flusher, entry) ? OUTCOME_UNDONE : op->outcome;
    } else {
        source_set_base(flusher->cache, op->ino, in_place->base_path, &in_place->base_version);
        if (op->outcome == OUTCOME_CONFLICT)
            conflict_add_note(flusher, op->ino,
                              "the parts that were not fetched are those of the origin's version");
    }
}
