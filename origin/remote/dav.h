/* What the files of the WebDAV origin share. Calls that are not described follow origin.h. */
#pragma once

#include "origin/remote/listing.h"
#include "origin/remote/web.h"

/* dav_look.c: all that only reads. A web server that has WebDAV can be read this way too. */

/* Checks that the root is a directory, and finds out what kind of server has it. */
int dav_meet(struct web *web);
int dav_stat(struct origin *origin, const char *path, struct origin_stat *st);
int dav_list(struct origin *origin, const char *path, origin_name_fn *each, void *context);
/* The directory is the first item. */
int dav_children(struct web *web, const char *path, struct listing *listing);

/* dav_verbs.c: one request each, with no look at what is there. */

int dav_upload(struct web *web, const char *path, const struct origin_source *source);
int dav_make_collection(struct web *web, const char *path);
int dav_erase(struct web *web, const char *path, bool directory);
/* The same where all that matters is that it is gone. */
int dav_discard(struct web *web, const char *path, bool directory);
/* -ESTALE if `to` is taken and may not be replaced, where the server checks that. */
int dav_move(struct web *web, const char *from, const char *to, bool directory, bool replace);

/* dav_turn.c: nodes take turns at a name, where the server would let each overwrite the other. */

struct turn {
    char *own, *shared;   /* directories: before the turn, and during it */
    char *waiting, *held; /* the file in each */
    bool taken;
};

/* `temporary` is a hidden path beside `path` that nobody else uses. */
struct turn turn_of(const char *path, const char *temporary);
/* A file that is renamed keeps its name until then, so an empty one holds the turn for it. */
struct turn turn_of_move(const char *from, const char *to);
void turn_clear(struct turn *turn);
#define auto_turn __attribute__((cleanup(turn_clear)))

/* Uploads the file to `waiting`. */
int turn_upload(struct web *web, const struct turn *turn, const struct origin_source *source);
/* Once a file is at `waiting`, waits for the turn. The file is then at `held`, and the turn lasts
 * until it is moved away. If that move finds no file, another node has ended the turn. */
int turn_take(struct web *web, struct turn *turn);
/* After that move. */
void turn_end(struct web *web, const struct turn *turn);
/* Removes what is left, however far the turn has got. With `moves`, also ends the turn of a move,
 * which may be an interrupted one. */
int turn_abandon(struct web *web, const struct turn *turn, bool moves);
/* Removes the item of a listing of `directory` if it is a turn that holds no data, or one
 * that a lost node left. */
bool turn_sweep(struct web *web, const char *directory, const struct listed *item);
