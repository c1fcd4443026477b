/* What a trial's counts suggest. */
#pragma once

#include <jansson.h>

/* For the directories of census_json(): [{"path", "options": [words of `bench`], "why"}], the best
 * for each directory first. */
json_t *advice_for(const json_t *directories);
