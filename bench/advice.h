/* What a trial's counts suggest. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* For the directories of census_json(): [{"path", "options": [words of `bench`], "why"}], the best
 * for each directory first. */
json_t *advice_for(const json_t *directories);

/* Whether the requests that a mount has served show no use of it. */
bool advice_untouched(const json_t *served);
