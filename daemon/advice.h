/* What to tell a person who may read it hours later, in a job's log, on another machine. */
#pragma once

#include "util/log.h"

/* This node's name. */
const char *advice_host(void);

/* `word` as a shell reads it back, for the caller to free. */
char *advice_quote(const char *word);

/* "on HOST, run: stagefs recover --state STATE" */
struct why advice_recover(const char *state);
