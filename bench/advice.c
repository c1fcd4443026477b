#include "bench/advice.h"

#include <string.h>

#include "util/cleanup.h"
#include "util/text.h"
#include "util/units.h"

#define MANY 100
#define LEAST_SHARE 0.1
#define SMALL_FILE ((double)MIB)

static double number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

/* NULL for a name that a rule line cannot hold as it is. */
static char *rule_for(const char *escaped, const char *word)
{
    auto_free char *pattern = must(malloc(2 * strlen(escaped) + 2));
    char *end = pattern;

    if (strchr(escaped, '\\'))
        return NULL;
    for (const char *at = escaped; *at; *end++ = *at++)
        if (strchr(" *?[\"'#,", *at))
            *end++ = '\\';
    *end = 0;
    return text_format("/%s%s** %s", pattern, *pattern ? "/" : "", word);
}

static void suggest(json_t *advice, const char *path, const char *word, bool packs_inputs,
                    const char *why)
{
    auto_free char *rule = rule_for(path, word);

    if (!rule)
        return;
    json_t *options = json_pack("[ss]", "--rule", rule);
    if (packs_inputs) {
        json_array_append_new(options, json_string("--pack"));
        json_array_append_new(options, json_string(*path ? path : "."));
    }
    json_array_append_new(advice,
                          json_pack("{sssoss}", "path", path, "options", options, "why", why));
}

static void advise(json_t *advice, const json_t *dir)
{
    const char *path = json_string_value(json_object_get(dir, "path"));
    const double created = number(dir, "created"), opened = number(dir, "opened");

    if (created >= MANY && number(dir, "removed") >= created / 2) {
        suggest(advice, path, "hold", false,
                "most files are flushed and then removed; held ones wait for a barrier");
    } else if (created >= MANY && number(dir, "bytes_written") / created <= SMALL_FILE) {
        suggest(
            advice, path, "pack", false,
            "many small files; packed ones are read through a mount, or after 'stagefs unpack'");
        if (number(dir, "named") >= created / 2)
            suggest(advice, path, "inplace", false,
                    "ordinary files without a temporary; a reader may see one half written");
    } else if (opened >= MANY && number(dir, "bytes_read") / opened <= SMALL_FILE) {
        suggest(advice, path, "pack", true,
                "many small inputs; pack them once with 'stagefs pack --remove'");
    } else if (!created && opened < number(dir, "total") / 10 &&
               number(dir, "bytes_read") < number(dir, "total") * KIB) {
        suggest(advice, path, "ttl=forever", false,
                "names are asked about again and again; only if they do not change during the job");
    }
}

json_t *advice_for(const json_t *directories)
{
    json_t *advice = must(json_array()), *dir;
    double total = 0;
    size_t i;

    json_array_foreach(directories, i, dir) total += number(dir, "total");
    json_array_foreach(directories, i, dir)
    {
        if (number(dir, "total") >= MANY && number(dir, "total") >= LEAST_SHARE * total)
            advise(advice, dir);
    }
    return advice;
}
