/* What the files of ops/ share. */
#pragma once

#include "stage/flush/flush.h"
#include "stage/ops/ops.h"
#include "util/cleanup.h"
#include "util/units.h"

/* Finds the call's task and user, and holds the lock until the end of the scope. */
#define SERVING(stage, call)                                                                       \
    task_identify((stage)->core, call);                                                            \
    user_identify((stage)->core, call);                                                            \
    LOCKED((stage)->core)

struct handle {
    struct open_file *file;
    uint64_t ino;
    const struct origin_user *user; /* who opened it: the kernel reads ahead as nobody */
    bool writer, rewriter;
    bool direct;  /* its writes come to the daemon, past the kernel's cache */
    bool through; /* a close flushes it */
    int access;   /* O_RDONLY and so on */
    char *path;   /* that it was opened by, under `through` */
    struct channel *channel;
    struct passthrough_use passthrough;
    bool streams; /* space_stream_read() knows it */
};

/* A pack holds what the origin itself cannot. */
static inline bool origin_holds(const struct stage *stage, const struct rule *rule, unsigned can)
{
    return origin_can(stage->core, can) ||
           (rule->kind == RULE_PACK && can & (ORIGIN_SYMLINKS | ORIGIN_MODES | ORIGIN_MTIMES));
}

static inline bool keeps_directory_times(const struct stage *stage)
{
    return origin_can(stage->core, ORIGIN_MTIMES) && !origin_can(stage->core, ORIGIN_DISCARD);
}

/* access.c: what the kernel does not check. These return 0, PARKED or an error. */

/* For a mask of R_OK, W_OK and X_OK. */
int access_check(struct stage *stage, struct call *call, const struct entry *entry, int mask);
/* fetch_acls(), once the origin has what lets the caller reach the entry. */
int access_fetch_acls(struct stage *stage, struct call *call, const struct entry *entry);
/* To look up names in a directory. They may stay in the kernel's cache only if all users whom the
 * kernel lets in are treated `alike`. */
int access_search(struct stage *stage, struct call *call, uint64_t ino, bool *alike);
/* To take the entry's name from the directory `ino`, which may be sticky. */
int access_removal(struct stage *stage, const struct call *call, uint64_t ino,
                   const struct entry *entry);
int access_as_owner(const struct stage *stage, const struct call *call, const struct entry *entry);
int access_change(struct stage *stage, struct call *call, const struct entry *entry,
                  const struct change *change);
/* Whether the caller may have the set-group-id bit on a file of that group. */
bool access_keeps_setgid(const struct stage *stage, const struct call *call, gid_t gid);

/* Whether the caller may change something under this rule. */
int change_allowed(struct stage *stage, const struct call *call, enum rule_kind kind);
/* Loads an entry that is about to be changed, and checks that it may be. */
int entry_for_change(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                     struct rule *rule);

/* open.c */
int open_entry(struct stage *stage, struct call *call, struct entry *entry, const struct rule *rule,
               struct opening *opening);

/* io.c: for a change of the bytes at which the kernel leaves that to the daemon. Puts the entry. */
void drop_set_id(struct stage *stage, const struct call *call, struct entry *entry);
/* A version that is too young to be trusted is known by its bytes, so a small file's are fetched
 * before a call gives them up. */
int fetch_before_loss(struct stage *stage, struct call *call, struct entry *entry);
/* Returns 0, PARKED or an error, and puts the entry. The file needs a writer. */
int truncate_entry(struct stage *stage, struct call *call, struct open_file *file,
                   struct entry *entry, uint64_t size);

/* attributes.c: puts the entry, whose ENTRY_NEW_* `flags` the origin must be told. Under `through`
 * that is waited for, unless the file is open for writing. */
int attributes_changed(struct stage *stage, struct call *call, struct entry *entry,
                       const struct rule *rule, uint32_t flags);

/* direct_io.c: files whose reads and writes go to the origin's own copy; see direct.h. */

bool direct_is(const struct stage *stage, uint64_t ino);
/* Both return whether the call is to be made at the origin, or PARKED. A change under no lock is
 * not. It `overwrites` if it may rest on what an open handle has read. */
int direct_for_open(struct stage *stage, struct call *call, const struct entry *entry,
                    const struct rule *rule, int flags);
int direct_for_change(struct stage *stage, struct call *call, uint64_t ino, bool overwrites);
/* For every new handle. Returns whether it has chosen the I/O path, as the file may be direct. */
bool direct_prepare(struct stage *stage, const struct entry *entry, const struct rule *rule,
                    struct opening *opening);
void direct_release(struct stage *stage, struct handle *handle);
/* The kernel looks a name up and then opens it, and tries that only twice. A lock file that other
 * nodes keep removing could never be opened. So one that a lookup has just found, and that has gone
 * since, counts as opened before its removal. */
void direct_note_lookup(struct stage *stage, const struct entry *entry, const struct rule *rule);
bool direct_just_removed(const struct stage *stage, const struct entry *entry);
/* These stand in for the calls on a direct file. The last accepts any file. */
int direct_open(struct stage *stage, struct call *call, uint64_t ino, const struct rule *rule,
                struct opening *opening);
int direct_open_removed(struct stage *stage, struct call *call, uint64_t ino,
                        struct opening *opening);
int direct_read(struct stage *stage, struct call *call, struct handle *handle, void *buffer,
                size_t size, uint64_t offset);
int direct_write(struct stage *stage, struct call *call, struct handle *handle, const void *bytes,
                 size_t size, uint64_t offset);
int direct_resize(struct stage *stage, struct call *call, struct entry *entry, uint64_t size,
                  bool by_handle);
int direct_allocate(struct stage *stage, struct call *call, struct handle *handle, int mode,
                    uint64_t offset, uint64_t size);
int direct_seek(struct stage *stage, uint64_t ino, uint64_t offset, int whence, uint64_t *found);
int direct_sync(struct stage *stage, struct call *call, uint64_t ino);

/* direct.c: ends a direct file that nothing uses; and the call's part in its work, if any. */
void direct_review(struct stage *stage, uint64_t ino);
void work_abandon(struct call *call);

/* locks.c: releases the locks of an open file description; ends a call's wait. */
void locks_release(struct stage *stage, const struct handle *handle);
void locks_call_ended(struct call *call);
/* Whether a lock on the file waits for its flush. */
bool locks_await_flush(const struct stage *stage, uint64_t ino);
/* Removing a lock file lets the next one in, so it flushes as a release does. May park. */
int locks_before_removal(struct stage *stage, struct call *call, uint64_t ino);

/* The mode that a write by an ordinary user, or a chown, leaves. */
static inline uint32_t without_set_id(uint32_t mode)
{
    return S_ISDIR(mode) ? mode : mode & ~(S_ISUID | (mode & S_IXGRP ? S_ISGID : 0));
}
