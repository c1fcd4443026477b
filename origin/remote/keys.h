/* The keys that sign S3 requests, and their renewal while a job runs. Whoever opens them owns them.
 * They are safe from any thread: their own lock guards the current set, and is not held while a
 * file is read or a command runs.
 */
#pragma once

#include "origin/remote/libraries.h"
#include "origin/remote/profile.h"
#include "origin/remote/reply.h"

struct keys;

int keys_open(const struct origin_options *options, struct keys **keys, struct why *why);
void keys_close(struct keys *keys);

/* The region, endpoint and CA file, as they were at the start. */
const struct profile *keys_profile(const struct keys *keys);

/* Sets the profile's CA file, and has the request signed unless there are no keys. Renews those
 * that are about to expire first. Returns a number that stands for the set that was used. */
uint64_t keys_sign(struct keys *keys, const char *region, CURL *handle,
                   struct curl_slist **headers);

/* Whether the keys may be why the server has refused. `reply` has its code read. */
bool keys_suspect(const struct reply *reply);
/* After such a refusal of the set `used`: looks for others, and returns whether there are any. */
bool keys_renew(struct keys *keys, uint64_t used);
/* Adds the cause and the way out to origin_detail(). Returns `rc`, or -EKEYEXPIRED. */
int keys_explain(struct keys *keys, const struct reply *reply, int rc);
