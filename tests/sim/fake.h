/* What the files of the fake origin share. */
#pragma once

#include "tests/sim/store.h"

#define PIECE (96 * KIB)

/* origin.c */

/* The way to the origin. After an error the request has no effect. */
int request(struct origin *origin, bool change, const char *what, const char *path);
/* A request about an object that must exist. */
int reach(struct origin *origin, bool change, const char *what, const char *path,
          struct object **object);
/* The way back, from a request that has had its effect. */
int reply(void);
void describe(struct object *object, struct origin_stat *st);
/* Ends a change that has been made. */
int done(struct object *object, struct origin_stat *st);
/* Copies the source's stretches of data, and then takes its size. */
int copy_source(struct origin *origin, const char *path, struct object *object,
                const struct origin_source *source);

/* origin_fallback.c */

bool crosses_boundary(const char *from, const char *to);
bool must_change_in_place(const struct origin_put *put);
int fake_copy(struct origin *origin, const char *from, const char *temporary, int64_t *began,
              struct origin_stat *st);
int fake_remove_copied(struct origin *origin, const char *from, const char *to, int64_t began);
int fake_abandon(struct origin *origin, const char *path, const char *temporary);
int fake_rewrite(struct origin *origin, const struct origin_put *put, uint64_t keep,
                 struct origin_stat *st);

/* origin_edit.c */

void object_lock(struct object *object);
int fake_edit(struct origin *origin, struct origin_edit *edit, struct origin_stat *st);

/* origin_read.c */

int fake_read(struct origin *origin, const char *path, const struct version *version,
              uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context);
int fake_hold(struct origin *origin, const char *path, const struct version *version,
              struct origin_file **file);
int fake_read_held(struct origin_file *file, const struct version *version, uint64_t offset,
                   uint64_t size, origin_sink_fn *sink, void *context);
int fake_stat_held(struct origin_file *file, struct origin_stat *st);
void fake_let_go(struct origin_file *file);
