#include "origin/inputs/foreign.h"

#include <errno.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/text.h"

#define UNPACK "; unpack it, and give the list that it holds"
#define AS_CSV "; save the sheet as CSV"
#define AS_TABLE "; make a table of it, with the columns path, url, size and a checksum"
#define WEB_PAGE                                                                                   \
    "a web page, such as a login page or an index; download the list itself, or mount the "        \
    "directory's URL as the origin"
#define SCRIPT "a download script; keep only its URLs, one a line"

static const struct {
    const char *start, *seems;
} kinds[] = {
    {"\x1f\x8b", "compressed with gzip" UNPACK},
    {"BZh91AY", "compressed with bzip2" UNPACK},
    {"\3757zXZ", "compressed with xz" UNPACK},
    {"\x28\xb5\x2f\xfd", "compressed with zstd" UNPACK},
    {"PK\3\4", "an xlsx or ods workbook, or a zip archive" AS_CSV ", or unpack the archive"},
    {"\xd0\xcf\x11\xe0", "an xls workbook" AS_CSV},
    {"\xff\xfe", "UTF-16; save it as UTF-8"},
    {"\xfe\xff", "UTF-16; save it as UTF-8"},
    {"PAR1\x15", "a Parquet file" AS_TABLE},
    {"%PDF-", "a PDF document" AS_TABLE},
    {"{\\rtf", "an RTF document; save it as plain text"},
    {"<!doctype html", WEB_PAGE},
    {"<html", WEB_PAGE},
    {"<head", WEB_PAGE},
    {"<!--", WEB_PAGE},
    {"<?xml", "XML" AS_TABLE},
    {"---\n", "YAML" AS_TABLE},
    {"---\r", "YAML" AS_TABLE},
    {"-----BEGIN PGP SIGNATURE", "a PGP signature; give the list that it signs"},
    {"version https://git-lfs", "a Git LFS pointer; run 'git lfs pull' to get the list itself"},
    {"wget -", SCRIPT},
    {"curl -", SCRIPT},
};

static const char *skip_space(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

static const char *kind_of(const char *text, size_t size)
{
    const char *start = skip_space(text + text_bom(text));

    for (size_t i = 0; i < COUNT(kinds); i++)
        if (!strncasecmp(start, kinds[i].start, strlen(kinds[i].start)))
            return kinds[i].seems;
    if (strlen(text) != size)
        return "UTF-16, a list of names that end in NUL, or no text at all; save it as UTF-8, "
               "with a line for each file";
    if (!*start)
        return NULL;
    const char *second = skip_space(start + 1), *end = start + strcspn(start, "\r\n");
    if (*second && strchr(*start == '{' ? "\"}" : *start == '[' ? "\"{[]" : "", *second))
        return "JSON" AS_TABLE;
    return *start == '<' && end[-1] == '>' ? "HTML or XML" AS_TABLE : NULL;
}

int foreign_refuse(const char *text, size_t size, struct why *why)
{
    const char *seems = kind_of(text, size);

    return seems ? why_set(why, -EINVAL, "seems to be %s", seems) : 0;
}
