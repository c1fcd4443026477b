/* The named transitions of an entry; entry.h says what each means. Nothing else changes flags. */
#include <sys/stat.h>

#include "cache/store.h"

#define LOG_STATE (ENTRY_APPENDED | ENTRY_DIVERGED | ENTRY_SHED)
#define SOURCE_STATE (ENTRY_FROM_PACK | ENTRY_WHOLE)

static void change(struct entry *entry, uint32_t cleared, uint32_t set)
{
    entry->flags = (entry->flags & ~cleared) | set;
}

void entry_born_here(struct entry *entry)
{
    entry->flags = ENTRY_XATTRS_KNOWN | (S_ISDIR(entry->mode) ? ENTRY_OWN_MODE : 0) |
                   (S_ISREG(entry->mode) ? ENTRY_DIRTY : 0);
}

void entry_born_there(struct entry *entry)
{
    entry->flags = ENTRY_UNSTATED;
}

void entry_born_as_old_copy(struct entry *entry, const struct entry *of)
{
    entry->flags = of->flags & ENTRY_DIVERGED;
    entry->seen = of->seen;
}

void entry_require_free_name(struct entry *entry)
{
    change(entry, 0, ENTRY_EXCLUSIVE);
}

void entry_accept_any_name(struct entry *entry)
{
    change(entry, ENTRY_EXCLUSIVE, 0);
}

void entry_changed(struct entry *entry)
{
    change(entry, ENTRY_PACKED | ENTRY_PINNED | ENTRY_WITHHELD, 0);
}

void entry_bytes_changed(struct entry *entry, uint64_t offset)
{
    change(entry, 0, ENTRY_DIRTY | (offset < entry->sent ? ENTRY_REWRITTEN : 0));
}

void entry_attrs_changed(struct entry *entry, uint32_t which)
{
    change(entry, 0, which & ENTRY_NEW_ATTRS);
}

void entry_mode_set_here(struct entry *entry, uint32_t mode)
{
    entry->mode = mode;
    change(entry, 0, ENTRY_OWN_MODE);
}

void entry_writing_began(struct entry *entry)
{
    change(entry, 0, ENTRY_WRITING);
}

void entry_kernel_writes(struct entry *entry, bool mapped)
{
    change(entry, 0, ENTRY_PASSED | (mapped ? ENTRY_MAPPED : 0));
}

void entry_writing_ended(struct entry *entry)
{
    change(entry, ENTRY_WRITING | ENTRY_PASSED | ENTRY_MAPPED, 0);
}

void entry_body_made(struct entry *entry)
{
    change(entry, 0, ENTRY_BODY);
}

void entry_body_dropped(struct entry *entry)
{
    change(entry, ENTRY_BODY | ENTRY_PINNED, 0);
    entry->stored = 0;
}

void entry_body_pinned(struct entry *entry)
{
    change(entry, 0, ENTRY_PINNED);
}

void entry_body_unpinned(struct entry *entry)
{
    change(entry, ENTRY_PINNED, 0);
}

void entry_body_is_only_copy(struct entry *entry)
{
    change(entry, 0, ENTRY_DIRTY);
}

void entry_intent_began(struct entry *entry, uint32_t taken)
{
    change(entry, taken & ENTRY_CHANGES, ENTRY_INTENT);
}

void entry_intent_ended(struct entry *entry, uint32_t returned)
{
    change(entry, ENTRY_INTENT | ENTRY_PINNED, returned & ENTRY_CHANGES);
}

void entry_changes_need_no_step(struct entry *entry, uint32_t which)
{
    change(entry, which & ENTRY_CHANGES, 0);
}

void entry_published(struct entry *entry)
{
    change(entry, ENTRY_EXCLUSIVE | ENTRY_SPILLED, 0);
}

void entry_copy_written(struct entry *entry, bool hidden)
{
    change(entry, LOG_STATE | SOURCE_STATE, hidden ? ENTRY_SPILLED : 0);
}

void entry_copy_gone(struct entry *entry)
{
    entry->seen = (struct version){0};
    change(entry, ENTRY_SPILLED | ENTRY_APPENDED | ENTRY_DIVERGED, 0);
}

void entry_withheld(struct entry *entry)
{
    change(entry, 0, ENTRY_WITHHELD);
}

void entry_log_appended(struct entry *entry, bool new_copy)
{
    change(entry, new_copy ? LOG_STATE | SOURCE_STATE | ENTRY_SPILLED : 0, ENTRY_APPENDED);
}

void entry_diverged(struct entry *entry)
{
    change(entry, 0, ENTRY_DIVERGED);
}

void entry_log_shed(struct entry *entry)
{
    change(entry, 0, ENTRY_SHED);
}

void entry_log_agrees(struct entry *entry)
{
    change(entry, ENTRY_DIVERGED | ENTRY_SHED, 0);
}

void entry_stated(struct entry *entry, bool fixed, bool whole)
{
    change(entry, ENTRY_UNSTATED | ENTRY_FIXED | ENTRY_WHOLE,
           (fixed ? ENTRY_FIXED : 0) | (whole ? ENTRY_WHOLE : 0));
}

void entry_mode_set_there(struct entry *entry, uint32_t mode)
{
    entry->mode = mode;
    change(entry, ENTRY_OWN_MODE, 0);
}

void entry_xattrs_learned(struct entry *entry)
{
    change(entry, 0, ENTRY_XATTRS_KNOWN);
}

void entry_xattrs_outdated(struct entry *entry)
{
    if (!(entry->flags & ENTRY_NEW_XATTRS))
        change(entry, ENTRY_XATTRS_KNOWN, 0);
}

void entry_detached(struct entry *entry)
{
    change(entry, ENTRY_CHANGES, ENTRY_DETACHED);
}

void entry_taken_over(struct entry *entry)
{
    entry_writing_ended(entry);
    change(entry, ENTRY_PINNED | ENTRY_LISTED, 0);
}

void entry_dir_keeps_mtime(struct entry *dir)
{
    change(dir, 0, ENTRY_OWN_MTIME);
}

void entry_dir_changed_there(struct entry *dir)
{
    change(dir, ENTRY_OWN_MTIME | ENTRY_NEW_MTIME, 0);
}

void entry_dir_listed(struct entry *dir, bool whole)
{
    change(dir, whole ? ENTRY_EVICTED : 0, ENTRY_LISTED);
}

void entry_dir_unlisted(struct entry *dir)
{
    change(dir, ENTRY_LISTED, 0);
}

void entry_dir_lacks_names(struct entry *dir)
{
    change(dir, ENTRY_LISTED, ENTRY_EVICTED);
}

void entry_dir_made_there(struct entry *dir)
{
    change(dir, ENTRY_LOST | ENTRY_PACKED | ENTRY_EVICTED, ENTRY_LISTED);
}

void entry_dir_found_there(struct entry *dir)
{
    change(dir, ENTRY_LOST | ENTRY_PACKED | ENTRY_LISTED, 0);
}

void entry_dir_gone_there(struct entry *dir, bool stays)
{
    dir->seen = (struct version){0};
    change(dir, ENTRY_CHANGES | ENTRY_EVICTED | ENTRY_OWN_MTIME, stays ? ENTRY_LOST : 0);
}
