/* The first line is a path, and the rest a rules file to match it against. */
#include "rules/rules.h"
#include "fuzz/fuzz.h"

/* The core matches only paths without empty names. */
static bool is_path(const char *path)
{
    return *path && *path != '/' && path[strlen(path) - 1] != '/' && !strstr(path, "//");
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    const uint8_t *end = memchr(bytes, '\n', size);
    size_t first = end ? (size_t)(end - bytes) : 0;
    auto_free char *line = fuzz_text(bytes, first), *text = fuzz_text(bytes + first, size - first);
    const char *path = is_path(line) ? line : "run/jobs/a/out.log";
    struct rules *rules = NULL;
    struct why why = {""};

    if (rules_add(&rules, "fuzz", text, size - first, &why)) {
        REQUIRE(*why.text);
        rules_free(rules);
        return 0;
    }
    log_set_level(LEVEL_ERROR);
    rules_warn(rules);
    for (int directory = 0; directory < 2; directory++) {
        struct rule rule = rules_match(rules, path, directory);
        json_auto_t *explained = rules_explain(rules, path, directory);
        const char *word = json_string_value(json_object_get(json_array_get(explained, 0), "word"));
        REQUIRE(word && !strcmp(word, rule_kind_name(rule.kind)));
        REQUIRE(rule.kind == RULE_FLUSH || rules_use(rules, rule.kind));
        REQUIRE(rule.kind != RULE_PACK || !rule.top ||
                (rule.top <= strlen(path) && strchr("/", path[rule.top])));
    }
    rules_free(rules);
    return 0;
}
