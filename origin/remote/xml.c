#include "origin/remote/xml.h"

#include <errno.h>
#include <malloc.h>
#include <string.h>

#include "origin/remote/libraries.h"
#include "util/cleanup.h"
#include "util/units.h"

#define MOST_DEPTH 32
#define MOST_MEMORY (8 * MIB)
#define PIECE (64 * KIB)

struct reader {
    XML_Parser parser;
    xml_element_fn *each;
    void *context;
    const char *fault;
    unsigned depth;
    size_t path_size[MOST_DEPTH + 1], text_size;
    char path[2048], text[16384];
};

/* expat keeps every distinct name and buffers a whole tag, so its allocator has a budget. */
static __thread size_t allocated;

static void *budget_realloc(void *old, size_t size)
{
    size_t others = allocated - malloc_usable_size(old);

    if (size > MOST_MEMORY || others + size > MOST_MEMORY)
        return NULL;
    void *fresh = must(realloc(old, size ?: 1));
    allocated = others + malloc_usable_size(fresh);
    return fresh;
}

static void *budget_malloc(size_t size)
{
    return budget_realloc(NULL, size);
}

static void budget_free(void *pointer)
{
    allocated -= malloc_usable_size(pointer);
    free(pointer);
}

static void refuse(struct reader *reader, const char *fault)
{
    reader->fault = fault;
    libexpat.XML_StopParser(reader->parser, XML_FALSE);
}

static void on_start(void *context, const char *name, const char **attributes)
{
    struct reader *reader = context;
    const char *colon = strrchr(name, ':'), *local = colon ? colon + 1 : name;
    size_t at = reader->path_size[reader->depth], size = strlen(local);

    if (reader->depth == MOST_DEPTH || at + size + 2 > sizeof reader->path) {
        refuse(reader, "it is nested too deeply");
        return;
    }
    if (reader->depth)
        reader->path[at++] = '/';
    memcpy(reader->path + at, local, size + 1);
    reader->path_size[++reader->depth] = at + size;
    reader->text_size = 0;
}

static void on_end(void *context, const char *name)
{
    struct reader *reader = context;

    if (reader->fault)
        return;
    reader->text[reader->text_size] = 0;
    reader->each(reader->context, reader->path, reader->text);
    reader->path[reader->path_size[--reader->depth]] = 0;
    reader->text_size = 0;
}

static void on_text(void *context, const char *text, int size)
{
    struct reader *reader = context;

    if (reader->text_size + size >= sizeof reader->text) {
        refuse(reader, "an element is too long");
        return;
    }
    memcpy(reader->text + reader->text_size, text, size);
    reader->text_size += size;
}

static void on_doctype(void *context, const char *name, const char *system, const char *public,
                       int has_subset)
{
    refuse(context, "it has a document type, as a web page has");
}

int xml_read(const char *bytes, size_t size, xml_element_fn *each, void *context, struct why *why)
{
    static const XML_Memory_Handling_Suite memory = {budget_malloc, budget_realloc, budget_free};
    auto_free struct reader *reader = NEW(struct reader);
    XML_Parser parser = must(libexpat.XML_ParserCreate_MM(NULL, &memory, NULL));
    enum XML_Status status;

    reader->parser = parser;
    reader->each = each;
    reader->context = context;
    libexpat.XML_SetUserData(parser, reader);
    libexpat.XML_SetElementHandler(parser, on_start, on_end);
    libexpat.XML_SetCharacterDataHandler(parser, on_text);
    libexpat.XML_SetStartDoctypeDeclHandler(parser, on_doctype);
    do {
        size_t piece = size < PIECE ? size : PIECE;
        size -= piece;
        status = libexpat.XML_Parse(parser, bytes, (int)piece, !size);
        bytes += piece;
    } while (size && status == XML_STATUS_OK);

    const char *fault = reader->fault;
    if (!fault && status != XML_STATUS_OK)
        fault = libexpat.XML_ErrorString(libexpat.XML_GetErrorCode(parser));
    libexpat.XML_ParserFree(parser);
    return fault ? why_set(why, -EPROTO, "the server's XML cannot be read: %s", fault) : 0;
}
