/* Reads XML from a server that is not trusted, in bounded memory. expat must be loaded. */
#pragma once

#include <stddef.h>

#include "util/log.h"

/* Called at the end of each element. `path` joins the names from the root down, without namespace
 * prefixes ("Error/Code"); `text` is what the element holds after its last child. */
typedef void xml_element_fn(void *context, const char *path, const char *text);

/* -EPROTO for anything malformed, cut short, nested too deeply or with a document type. */
int xml_read(const char *bytes, size_t size, xml_element_fn *each, void *context, struct why *why);
