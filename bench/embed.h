/* bench/report/ as a zip archive that Python can run. The build makes it with embed.py. */
#pragma once

#include <stddef.h>

extern const unsigned char report_zip[];
extern const size_t report_zip_size;
