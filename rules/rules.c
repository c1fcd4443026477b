#include "rules/rules.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "rules/line.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/text.h"

struct rules {
    struct line *lines;
    size_t count;
};

static void drop_lines(struct rules *rules, size_t keep)
{
    while (rules->count > keep) {
        struct line *line = &rules->lines[--rules->count];
        pattern_free(line->pattern);
        free(line->source);
        free(line->text);
    }
}

void rules_free(struct rules *rules)
{
    if (!rules)
        return;
    drop_lines(rules, 0);
    free(rules->lines);
    free(rules);
}

static int refuse_size(const char *source, struct why *why)
{
    return why_set(why, -EFBIG,
                   "%s: a rules file may hold at most %d KiB; cover many paths with one pattern",
                   source, RULES_MAX_SIZE / 1024);
}

/* A NUL is refused here too, so that callers may keep the text as a string. */
static int check_text(const char *source, const char *text, size_t size, struct why *why)
{
    if (size > RULES_MAX_SIZE)
        return refuse_size(source, why);
    if (memchr(text, 0, size))
        return why_set(why, -EINVAL,
                       "%s: holds NUL bytes, so it is UTF-16 or not text; save it as UTF-8",
                       source);
    return 0;
}

int rules_read(const char *path, char **text, size_t *size, struct why *why)
{
    auto_free char *loaded = NULL;
    size_t length = 0;
    int rc = file_load(path, RULES_MAX_SIZE, &loaded, &length);

    if (rc == -EFBIG)
        return refuse_size(path, why);
    if (rc < 0)
        return why_set(why, rc, "cannot read the rules file %s: %s", path, strerror(-rc));
    rc = check_text(path, loaded, length, why);
    if (rc < 0)
        return rc;
    *text = TAKE(loaded);
    if (size)
        *size = length;
    return 0;
}

/* Cuts the next line off *rest, and returns it without a byte-order mark or outer blanks. */
static char *take_line(char **rest)
{
    char *line = *rest, *end = line + strcspn(line, "\r\n");

    *rest = end + (strncmp(end, "\r\n", 2) ? *end != 0 : 2);
    while (end > line && isspace((unsigned char)end[-1]))
        end--;
    *end = 0;
    line += text_bom(line);
    return line + strspn(line, " \t");
}

static int add_lines(struct rules *rules, const char *source, char *rest, struct why *why)
{
    for (unsigned number = 1; *rest; number++) {
        const char *text = take_line(&rest);
        struct line line = {.number = number};
        struct why cause;

        if (!*text || *text == '#')
            continue;
        int rc = line_parse(text, &line, &cause);
        if (rc < 0)
            return why_set(why, rc, "%s:%u: %s", source, number, cause.text);
        line.source = must(strdup(source));
        line.text = must(strdup(text));
        rules->lines = must(reallocarray(rules->lines, rules->count + 1, sizeof line));
        rules->lines[rules->count++] = line;
    }
    return 0;
}

int rules_add(struct rules **rules, const char *source, const char *text, size_t size,
              struct why *why)
{
    int rc = check_text(source, text, size, why);

    if (rc < 0)
        return rc;
    auto_free char *copy = must(strndup(text, size));
    struct rules *set = *rules ? *rules : NEW(struct rules);
    size_t before = set->count;
    rc = add_lines(set, source, copy, why);
    if (rc == 0)
        *rules = set;
    else if (*rules)
        drop_lines(set, before);
    else
        rules_free(set);
    return rc;
}

/* Finds the line that decides each part, or NULL. No pattern matches the root. */
static struct rule decide(const struct rules *rules, const char *path, bool directory,
                          const struct line *by[PART_COUNT])
{
    int64_t value[PART_COUNT] = {[PART_KIND] = RULE_FLUSH, [PART_TTL] = RULE_NO_TTL};
    unsigned undecided = (1U << PART_COUNT) - 1;
    const char *name = path_name(path);

    for (size_t i = rules && *path ? rules->count : 0; i--;) {
        const struct line *line = &rules->lines[i];
        if (!(line->parts & undecided) || !pattern_match(line->pattern, path, name, directory))
            continue;
        for (unsigned part = 0; part < PART_COUNT; part++)
            if (line->parts & undecided & 1U << part) {
                by[part] = line;
                value[part] = line->value[part];
            }
        undecided &= ~line->parts;
    }
    return (struct rule){
        .kind = (enum rule_kind)value[PART_KIND],
        .private = value[PART_PRIVATE],
        .pin = value[PART_PIN],
        .inplace = value[PART_INPLACE],
        .ttl = value[PART_TTL],
        .top = value[PART_KIND] == RULE_PACK ? pattern_top(by[PART_KIND]->pattern, path) : 0,
    };
}

struct rule rules_match(const struct rules *rules, const char *path, bool directory)
{
    const struct line *by[PART_COUNT] = {0};

    return decide(rules, path, directory, by);
}

/* `through`, `private` and `ttl` have their uses for a directory alone. */
static bool is_for_files(const struct line *line, enum rule_part part)
{
    int64_t value = line->value[part];

    if (part == PART_KIND)
        return value != RULE_FLUSH && value != RULE_THROUGH;
    return (part == PART_PIN || part == PART_INPLACE) && value;
}

/* Whether a file in `directory` gets neither the line's word nor one that was written for it. */
static bool misses_files(const struct rules *rules, const struct line *line, const char *directory)
{
    const struct line *by[PART_COUNT] = {0};
    auto_free char *file = path_join(directory, "~");

    decide(rules, file, false, by);
    for (unsigned part = 0; part < PART_COUNT; part++)
        if (is_for_files(line, part) && (!by[part] || (by[part]->value[part] != line->value[part] &&
                                                       pattern_match(by[part]->pattern, directory,
                                                                     path_name(directory), true))))
            return true;
    return false;
}

void rules_warn(const struct rules *rules)
{
    for (size_t i = 0; rules && i < rules->count; i++) {
        const struct line *line = &rules->lines[i];
        auto_free char *directory = pattern_sample_directory(line->pattern);

        if (!directory || !misses_files(rules, line, directory))
            continue;
        auto_free char *here = pattern_for_contents(line->pattern, false);
        auto_free char *anywhere = pattern_for_contents(line->pattern, true);
        auto_free char *other = anywhere ? text_format(", or '%s' at any depth", anywhere) : NULL;
        log_warning("%s:%u: the pattern covers the directory and none of its files; for those, "
                    "write '%s'%s",
                    line->source, line->number, here, other ?: "");
    }
}

bool rules_pack_tops(const struct rules *rules, const char *directory, struct rule_tops *tops)
{
    bool found = false;

    for (size_t i = 0; rules && i < rules->count; i++) {
        const struct line *line = &rules->lines[i];
        if (!(line->parts & 1U << PART_KIND) || line->value[PART_KIND] != RULE_PACK ||
            !pattern_top_holds(line->pattern, directory))
            continue;
        size_t top = pattern_top(line->pattern, directory);
        tops->highest = found && tops->highest < top ? tops->highest : top;
        tops->deepest = found && tops->deepest > top ? tops->deepest : top;
        found = true;
    }
    return found;
}

bool rules_use(const struct rules *rules, enum rule_kind kind)
{
    for (size_t i = 0; rules && i < rules->count; i++)
        if (rules->lines[i].parts & 1U << PART_KIND && rules->lines[i].value[PART_KIND] == kind)
            return true;
    return false;
}

bool rules_use_forever(const struct rules *rules)
{
    for (size_t i = 0; rules && i < rules->count; i++)
        if (rules->lines[i].parts & 1U << PART_TTL && rules->lines[i].value[PART_TTL] == FOREVER)
            return true;
    return false;
}

static void explain_word(json_t *words, const char *word, const struct line *line)
{
    json_t *row = json_pack("{ss}", "word", word);

    if (line)
        json_object_update_new(row, json_pack("{so si so}", "source", text_json(line->source),
                                              "line", line->number, "text", text_json(line->text)));
    json_array_append_new(words, row);
}

json_t *rules_explain(const struct rules *rules, const char *path, bool directory)
{
    const struct line *by[PART_COUNT] = {0};
    struct rule rule = decide(rules, path, directory, by);
    json_t *words = json_array();

    explain_word(words, rule_kind_name(rule.kind), by[PART_KIND]);
    if (by[PART_PRIVATE])
        explain_word(words, rule.private ? "private" : "-private", by[PART_PRIVATE]);
    if (by[PART_PIN])
        explain_word(words, rule.pin ? "pin" : "-pin", by[PART_PIN]);
    if (by[PART_INPLACE])
        explain_word(words, rule.inplace ? "inplace" : "-inplace", by[PART_INPLACE]);
    if (by[PART_TTL]) {
        auto_free char *seconds = text_format("ttl=%.10gs", (double)rule.ttl / SECOND);
        const char *word = rule.ttl == FOREVER ? "ttl=forever" : seconds;
        explain_word(words, rule.ttl == RULE_NO_TTL ? "-ttl" : word, by[PART_TTL]);
    }
    return words;
}
