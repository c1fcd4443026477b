/* A directory of packs, and nodes that each have a view of it. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "origin/pack/pack.h"

struct node {
    struct pack_store *store;
    struct pack_view *view;
    struct pack_batch *batch;
    int fd;
    uint32_t uid;
};

#define NODES 3

extern char *rig_top;
extern struct origin *rig_origin;
extern struct node nodes[NODES];

int packs_setup(void **state);
int packs_teardown(void **state);

/* Refreshes, and begins a batch. */
void node_begin(struct node *node);
/* One of: "put PATH TEXT", "symlink PATH TARGET", "mkdir PATH", "rm PATH", "mv FROM TO",
 * "ln FROM TO", "chmod PATH OCTAL". It replaces what the batch sees. */
int node_try(struct node *node, const char *change);
/* Those changes, separated by commas, must succeed. */
void node_change(struct node *node, const char *changes);
/* Gives the pack's whole path, which lasts until the next call. */
const char *node_publish(struct node *node);
/* All three. */
const char *node_commit(struct node *node, const char *changes);

/* The sorted tree from a cold view, as "d/ d/f=TEXT l->TARGET", with "!" for a conflict's suffix.
 * It lasts until the next call. */
const char *shown(void);
char *node_read(struct node *node, const struct pack_entry *entry);
void sort_words(char *text);
