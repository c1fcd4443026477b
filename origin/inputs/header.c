#include "origin/inputs/header.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "util/cleanup.h"

#define MOST_TITLE 32
#define LAST_RANK 1000

/* Titles count by their letters and digits alone. The better ones come first. */
static const char *const plain_titles[] = {
    [ROLE_PATH] = " path filepath destination dest filename file target name ",
    [ROLE_SOURCE] = " url uri sourceurl source src location link ",
    [ROLE_SIZE] = " bytes sizebytes filesize size length ",
};

static void simplify(const char *title, char word[MOST_TITLE])
{
    size_t size = 0;

    for (; *title && size < MOST_TITLE - 1; title++)
        if (isalnum((unsigned char)*title))
            word[size++] = tolower((unsigned char)*title);
    word[size] = 0;
}

/* Moves past one of `words`, which are separated by blanks, if the text begins with it. */
static bool take_word(const char **text, const char *words)
{
    for (size_t size; *words; words += size + (words[size] == ' ')) {
        size = strcspn(words, " ");
        if (!strncmp(*text, words, size)) {
            *text += size;
            return true;
        }
    }
    return false;
}

/* Only a title that is made of these words is the file's own checksum: git_hash is not. */
static struct column checksum_column(const char *word)
{
    struct column column = {ROLE_OTHER};

    while (*word) {
        const char *start = word;
        if (take_word(&word, "md5 sha1 sha224 sha256 sha384 sha512"))
            column = (struct column){ROLE_CHECKSUM,
                                     .algorithm = checksum_algorithm(start, word - start)};
        else if (checksum_is_foreign(word))
            return (struct column){ROLE_FOREIGN_CHECKSUM};
        else if (take_word(&word, "checksum chksum hash digest integrity sha"))
            column.role = ROLE_CHECKSUM;
        else if (!take_word(&word, "file content expected known sum hex base64 b64 value s"))
            return (struct column){ROLE_OTHER};
    }
    return column;
}

/* Such as download_url, but not license_url. */
static bool is_long_title(const char *word, const char *prefixes, const char *ends)
{
    while (take_word(&word, prefixes))
        continue;
    return take_word(&word, ends) && !*word;
}

static struct column column_named(const char *title)
{
    char word[MOST_TITLE], padded[MOST_TITLE + 2];

    simplify(title, word);
    snprintf(padded, sizeof padded, " %s ", word);
    for (enum role role = ROLE_PATH; role <= ROLE_SIZE; role++) {
        const char *found = strstr(plain_titles[role], padded);
        if (found)
            return (struct column){role, found - plain_titles[role]};
    }
    if (is_long_title(word, "file data download direct https http s3 remote", "url uri link"))
        return (struct column){ROLE_SOURCE, LAST_RANK};
    if (is_long_title(word, "file local relative rel", "path name"))
        return (struct column){ROLE_PATH, LAST_RANK};
    return checksum_column(word);
}

static size_t find_title(const struct header *header, const char *start, const char *end)
{
    for (size_t i = 0; i < header->titles.count; i++) {
        char word[MOST_TITLE];
        const char *rest = word;
        simplify(header->titles.text[i], word);
        if (take_word(&rest, start) && !strcmp(rest, end))
            return i;
    }
    return NO_COLUMN;
}

static void find_ena_groups(struct header *header)
{
    static const char *const kinds[COUNT(header->groups)] = {"fastq", "submitted", "sra", "bam"};

    for (size_t i = 0; i < COUNT(kinds); i++) {
        header->groups[i] = (struct ena_group){find_title(header, kinds[i], "ftp"),
                                               find_title(header, kinds[i], "bytes"),
                                               find_title(header, kinds[i], "md5")};
        header->ena |= header->groups[i].ftp != NO_COLUMN;
    }
}

/* A long title counts only where no plain one does, so that it cannot stand in for an empty cell.
 */
static void drop_long_titles(struct header *header, enum role role)
{
    struct column *const columns = header->columns, *const end = columns + header->titles.count;
    bool has_plain = false;

    for (const struct column *column = columns; column < end; column++)
        has_plain |= column->role == role && column->rank != LAST_RANK;
    for (struct column *column = columns; has_plain && column < end; column++)
        if (column->role == role && column->rank == LAST_RANK)
            column->role = ROLE_OTHER;
}

bool header_identify(struct header *header)
{
    header->known = 0;
    header->has_path = header->has_source = header->ena = false;
    for (size_t i = 0; i < header->titles.count; i++) {
        enum role role = (header->columns[i] = column_named(header->titles.text[i])).role;
        header->known += role != ROLE_OTHER;
        header->has_path |= role == ROLE_PATH;
        header->has_source |= role == ROLE_SOURCE;
    }
    drop_long_titles(header, ROLE_PATH);
    drop_long_titles(header, ROLE_SOURCE);
    if (!header->has_source)
        find_ena_groups(header);
    header->known += header->ena;
    header->gdc = !header->has_source && find_title(header, "id", "") == 0 &&
                  find_title(header, "file", "name") == 1 && find_title(header, "md5", "") == 2 &&
                  find_title(header, "size", "") == 3;
    return header->has_path || header->has_source || header->ena;
}

int header_check(const struct header *header, struct why *why)
{
    for (size_t i = 0; i < header->titles.count; i++) {
        const struct column *column = &header->columns[i];
        if (column->role == ROLE_OTHER || column->role > ROLE_SIZE || column->rank == LAST_RANK)
            continue;
        for (const struct column *other = header->columns; other < column; other++)
            if (other->role == column->role && other->rank == column->rank)
                return why_set(why, -EINVAL, "the column '%s' is there twice; rename one",
                               header->titles.text[i]);
    }
    return 0;
}
