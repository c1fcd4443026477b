/* Libraries that are loaded on first use. Linking libcurl or libarchive would add milliseconds to
 * every start of the program, and `stagefs exec` starts once per task.
 *
 *     #define ZIP_CALLS(X) X(zip_open) X(zip_close)
 *     static struct { ZIP_CALLS(LAZY_POINTER) } zip;
 *     lazy_load("libzip.so.4", (const char *[]){ZIP_CALLS(LAZY_NAME) NULL}, &zip, why);
 */
#pragma once

#include "util/log.h"

#define LAZY_POINTER(name) __typeof__(name) *(name);
#define LAZY_NAME(name) #name,

/* Fills `table` with one pointer per name. Not safe while another thread uses that table. */
int lazy_load(const char *library, const char *const *names, void *table, struct why *why);
