/* What the files of ops/ share. */
#pragma once

#include "stage/flush/flush.h"
#include "stage/ops/ops.h"
#include "util/cleanup.h"
#include "util/units.h"

/* Finds the call's task, and holds the lock until the end of the scope. */
#define SERVING(stage, call)                                                                       \
    task_identify((stage)->core, call);                                                            \
    LOCKED((stage)->core)

struct handle {
    struct open_file *file;
    uint64_t ino;
    bool writer;
    bool through; /* a close flushes it */
    struct passthrough_use passthrough;
    uint64_t next, run; /* where a sequential reader goes on, and how far it has come */
};

/* access.c */

/* Whether the caller may change something under this rule. */
int change_allowed(struct stage *stage, const struct call *call, enum rule_kind kind);
/* Loads an entry that is about to be changed, and checks that it may be. */
int entry_for_change(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                     struct rule *rule);

/* open.c */
int open_entry(struct stage *stage, struct call *call, struct entry *entry, const struct rule *rule,
               struct opening *opening);

/* io.c: returns 0, PARKED or an error, and puts the entry. The file needs a writer. */
int truncate_entry(struct stage *stage, struct call *call, struct open_file *file,
                   struct entry *entry, uint64_t size);

/* attributes.c: puts the entry, whose ENTRY_NEW_* `flags` the origin must be told. Under `through`
 * that is waited for, unless the file is open for writing. */
int attributes_changed(struct stage *stage, struct call *call, struct entry *entry,
                       const struct rule *rule, uint32_t flags);
