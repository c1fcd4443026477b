#include "origin/remote/aws_file.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/reply.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_FILE (16 * MIB)
#define BLANKS " \t"
#define COMMAND "credential_process"

struct parser {
    json_t *sections, *section;
    const char *outer; /* the last key, if deeper lines belong to it */
    size_t indent;     /* of that */
};

json_t *aws_words(const char *text)
{
    json_auto_t *words = json_array();
    auto_free char *word = must(malloc(strlen(text) + 1));

    while (*(text += strspn(text, BLANKS))) {
        size_t size = 0;
        char quote = 0;

        for (; *text && (quote || !strchr(BLANKS, *text)); text++) {
            if (*text == '\\' && text[1] && (!quote || (quote == '"' && strchr("\"\\", text[1]))))
                word[size++] = *++text;
            else if (*text == quote)
                quote = 0;
            else if (!quote && strchr("'\"", *text))
                quote = *text;
            else
                word[size++] = *text;
        }
        if (quote)
            return NULL;
        json_array_append_new(words, json_stringn_nocheck(word, size));
    }
    return json_incref(words);
}

static char *trim(char *text)
{
    text += strspn(text, BLANKS);
    for (size_t end = strlen(text); end && strchr(BLANKS, text[end - 1]);)
        text[--end] = 0;
    return text;
}

/* Takes off a comment and quotes, which no key, region or URL holds. */
static char *bare(char *value)
{
    for (char *at = value; (at = strpbrk(at, "#;")); at++)
        if (at > value && strchr(BLANKS, at[-1]))
            *at = 0;
    value = trim(value);
    size_t size = strlen(value);
    if (size < 2 || !strchr("'\"", *value) || value[size - 1] != *value)
        return value;
    value[size - 1] = 0;
    return value + 1;
}

/* These three return what is wrong with the line, or NULL. */
static const char *begin_section(struct parser *parser, char *header)
{
    char *end = strchr(header, ']');
    auto_bytes struct bytes name = {0};

    if (!end)
        return "the section's name lacks its ]";
    *end = 0;
    json_auto_t *words = aws_words(header);
    for (size_t i = 0; i < json_array_size(words); i++) {
        const json_t *word = json_array_get(words, i);
        bytes_add(&name, " ", i > 0);
        bytes_add(&name, json_string_value(word), json_string_length(word));
    }
    const char *key = name.data ?: header;
    if (!json_object_get(parser->sections, key))
        json_object_set_new_nocheck(parser->sections, key, json_object());
    *parser = (struct parser){parser->sections, json_object_get(parser->sections, key)};
    return NULL;
}

static const char *take_setting(struct parser *parser, char *line, size_t indent, bool inner)
{
    char *value = strpbrk(line, "=:");

    if (!value)
        return "it is neither [SECTION] nor KEY = VALUE; join or remove it";
    if (!parser->section)
        return "a setting comes before any section; put [default] above it";
    *value++ = 0;
    char *name = trim(line);
    for (char *c = name; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    bool command = !strcmp(name, COMMAND);
    value = command ? trim(value) : bare(value);
    auto_free char *key = inner ? text_format("%s.%s", parser->outer, name) : must(strdup(name));
    const char *before = json_string_value(json_object_get(parser->section, key));
    if (before && strcmp(before, value))
        return "this section has given that key another value already; remove one";
    json_object_set_new_nocheck(parser->section, key, json_string_nocheck(value));
    if (!inner) {
        parser->outer = command || !*value ? name : NULL;
        parser->indent = indent;
    }
    return NULL;
}

static const char *take_line(struct parser *parser, char *line)
{
    const size_t indent = strspn(line, BLANKS);
    const bool inner = parser->outer && indent > parser->indent;

    line = trim(line);
    if (!*line || *line == '#' || *line == ';')
        return NULL;
    if (*line == '[')
        return begin_section(parser, line + 1);
    if (!inner || strcmp(parser->outer, COMMAND))
        return take_setting(parser, line, indent, inner);
    json_t *command = json_object_get(parser->section, COMMAND);
    auto_free char *longer = text_format("%s %s", json_string_value(command), line);
    json_string_set_nocheck(command, longer);
    return NULL;
}

int aws_file_read(const char *path, json_t **sections, struct why *why)
{
    json_auto_t *found = json_object();
    struct parser parser = {found};
    auto_free char *text = NULL;
    size_t size = 0;
    struct stat st;
    int rc = !stat(path, &st) && S_ISREG(st.st_mode) ? file_load(path, MOST_FILE, &text, &size) : 0;

    if (rc)
        return why_set(why, -EACCES, "cannot read %s: %s", path, strerror(-rc));
    if (text && strlen(text) < size)
        return why_set(why, -EINVAL, "%s is not plain text; if it is UTF-16, save it as UTF-8",
                       path);
    char *line = text ? text + text_bom(text) : NULL;
    for (unsigned number = 1; line && *line; number++) {
        char *end = line + strcspn(line, "\r\n");
        char *next = end + (strncmp(end, "\r\n", 2) ? *end != 0 : 2);

        *end = 0;
        const char *fault = take_line(&parser, line);
        if (fault)
            return why_set(why, -EINVAL, "%s, line %u: %s", path, number, fault);
        line = next;
    }
    *sections = json_incref(found);
    return 0;
}
