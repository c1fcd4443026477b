/* Rules: what happens to a path, and the patterns that they are written with. Whoever reads a set
 * or compiles a pattern owns it. Neither changes afterwards, so any thread may use it with no lock.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/log.h"

/* These exclude each other: a later line's replaces an earlier one's. */
enum rule_kind {
    RULE_FLUSH,
    RULE_HOLD,
    RULE_LOCAL,
    RULE_LOG,
    RULE_MARKER,
    RULE_PACK,
    RULE_THROUGH
};

#define RULE_NO_TTL INT64_C(-1)
#define RULES_MAX_SIZE 262144 /* bytes in one text */

struct rule {
    enum rule_kind kind;
    bool private, pin, inplace;
    int64_t ttl; /* RULE_NO_TTL, a duration or FOREVER */
    /* Under `pack`: the length of the path's prefix that is the pattern's top directory, without a
     * final slash; 0 is the root. */
    size_t top;
};

struct rules;

/* Adds the lines of `text` to *rules (which starts as NULL), after those that it has. `source`
 * names the text in messages. After an error the set is as it was. */
int rules_add(struct rules **rules, const char *source, const char *text, size_t size,
              struct why *why);
/* Adds the built-in profiles that `names`, which may be NULL, lists with commas. `text` gets all
 * their lines, for the caller to free. After an error the set may have the earlier ones. */
int rules_add_profiles(struct rules **rules, const char *names, char **text, struct why *why);
/* The text of a rules file, for the caller to free; one past the size limit is refused. */
int rules_read(const char *path, char **text, size_t *size, struct why *why);
void rules_free(struct rules *rules);

/* Logs a warning for each line that says of a directory what was surely meant for its files. */
void rules_warn(const struct rules *rules);

/* `path` is relative to the mount's root. NULL rules say `flush`, and so does any set for the root
 * itself. It runs on most requests, so it allocates nothing. */
struct rule rules_match(const struct rules *rules, const char *path, bool directory);
/* The same for people: [{"word", "source", "line", "text"}], the kind first. A default has only
 * "word". */
json_t *rules_explain(const struct rules *rules, const char *path, bool directory);
/* The top directories of `pack` lines that are `directory` or lie above it, as in struct rule. */
struct rule_tops {
    size_t highest, deepest;
};

/* Returns whether there is one. */
bool rules_pack_tops(const struct rules *rules, const char *directory, struct rule_tops *tops);
/* Whether any line has this word. */
bool rules_use(const struct rules *rules, enum rule_kind kind);
bool rules_use_forever(const struct rules *rules);
const char *rule_kind_name(enum rule_kind kind);

/* Patterns with gitignore's meaning. A pattern never changes once compiled, so any thread may use
 * it. Paths are relative, with no empty component; they are compared as bytes.
 */

struct pattern;

/* Refuses what could never match, such as an unclosed bracket. */
int pattern_compile(const char *text, struct pattern **pattern, struct why *why);
void pattern_free(struct pattern *pattern);

/* `name` is the last component of `path`. Allocates nothing, and takes at worst the product of the
 * two lengths. */
bool pattern_match(const struct pattern *pattern, const char *path, const char *name,
                   bool directory);

/* A path that the pattern matches, if it matches only directories; or NULL. The caller frees it. */
char *pattern_sample_directory(const struct pattern *pattern);
/* The text of a pattern for all that is in such a directory, for the caller to free. A bare name
 * then counts from the root, unless `any_depth` is set; for other patterns that gives NULL. */
char *pattern_for_contents(const struct pattern *pattern, bool any_depth);

/* The length of the pattern's top directory in a path that it matches. That is the last directory
 * which the pattern names without a wildcard, before any "**"; with none, the root. */
size_t pattern_top(const struct pattern *pattern, const char *path);

/* Whether such a directory is `path` or lies above it. */
bool pattern_top_holds(const struct pattern *pattern, const char *path);

/* `text` as such a path, for the caller to free: without "." and empty components. NULL if it has a
 * "..". */
char *path_clean(const char *text);
