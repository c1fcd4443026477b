#include "origin/remote/keys.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "origin/remote/key_process.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/pool.h"
#include "util/text.h"

#define RENEW_AHEAD (300 * SECOND)
#define COMMAND_PAUSE (5 * SECOND) /* after a renewal, so that refusals do not storm its server */

struct keys {
    struct profile_place place;
    struct profile first;
    bool other_user;

    pthread_mutex_t lock;
    pthread_cond_t renewed;
    struct profile now;
    uint64_t number;           /* of `now` */
    int64_t expires, renew_at; /* by clock_wall() */
    int64_t pause_until;       /* by clock_now() */
    bool renewing;
    struct why failure; /* of the last renewal, or "" */
};

/* What goes into a header must be one word. */
static bool is_word(const char *text)
{
    while (text && *text > ' ' && *text < 0x7f)
        text++;
    return !text || !*text;
}

static int check_keys(const struct profile_place *place, const struct profile *profile,
                      struct why *why)
{
    if (!profile->id != !profile->secret && !profile->file)
        return why_set(why, -EINVAL,
                       "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
    if (!profile->id != !profile->secret)
        return why_set(why, -EINVAL,
                       "the profile '%s' in %s needs both aws_access_key_id and "
                       "aws_secret_access_key",
                       place->name, profile->file);
    if (!is_word(profile->id) || !is_word(profile->token) ||
        (profile->secret && strpbrk(profile->secret, "\r\n")))
        return why_set(why, -EINVAL,
                       "an S3 key or token from %s holds a line break, a space or a character that "
                       "is not ASCII; set it again without",
                       profile->file ?: "the environment");
    return 0;
}

/* -EAGAIN if that takes a command, and `may_run` is false. */
static int load(const struct keys *keys, bool may_run, struct profile *profile, int64_t *expires,
                struct why *why)
{
    int rc = profile_read(&keys->place, profile, why);

    *expires = FOREVER;
    if (!rc && profile->command)
        rc = may_run ? key_process_run(&keys->place, keys->other_user, profile, expires, why)
                     : -EAGAIN;
    return rc ?: check_keys(&keys->place, profile, why);
}

static bool same_text(const char *a, const char *b)
{
    return !strcmp(a ?: "", b ?: "");
}

/* Takes over `found`, and leaves the old set there. */
static void adopt(struct keys *keys, struct profile *found, int64_t expires)
{
    const struct profile old = keys->now;
    const int64_t left = expires - clock_wall();

    keys->number += !same_text(old.id, found->id) || !same_text(old.secret, found->secret) ||
                    !same_text(old.token, found->token);
    keys->now = *found;
    *found = old;
    keys->expires = expires;
    keys->renew_at = expires - MIN(RENEW_AHEAD, left / 2);
}

int keys_open(const struct origin_options *options, struct keys **keys, struct why *why)
{
    struct keys *made = NEW(struct keys);
    auto_profile struct profile found = {0};
    int64_t expires;

    made->other_user = options->other_user;
    pthread_mutex_init(&made->lock, NULL);
    condition_init(&made->renewed);
    int rc = profile_locate(options, &made->place, why) ?: load(made, true, &found, &expires, why);
    /* A public bucket needs nothing of a profile that nobody has asked for. */
    if (!rc && found.unsupported && made->place.chosen)
        rc = why_set(why, -EINVAL, "%s", found.unsupported);
    if (rc) {
        keys_close(made);
        return rc;
    }
    made->first = (struct profile){TAKE(found.region), TAKE(found.endpoint), TAKE(found.ca_file)};
    adopt(made, &found, expires);
    *keys = made;
    return 0;
}

void keys_close(struct keys *keys)
{
    if (!keys)
        return;
    profile_place_clear(&keys->place);
    profile_clear(&keys->first);
    profile_clear(&keys->now);
    pthread_cond_destroy(&keys->renewed);
    pthread_mutex_destroy(&keys->lock);
    free(keys);
}

const struct profile *keys_profile(const struct keys *keys)
{
    return &keys->first;
}

/* Needs the lock, and gives it up meanwhile. A failure leaves the keys as they are. */
static void renew(struct keys *keys)
{
    const bool may_run = clock_now() >= keys->pause_until;
    const uint64_t before = keys->number;
    auto_profile struct profile found = {0};
    int64_t expires;
    struct why why;

    keys->renewing = true;
    pthread_mutex_unlock(&keys->lock);
    int rc = load(keys, may_run, &found, &expires, &why);
    pthread_mutex_lock(&keys->lock);
    if (!rc && !found.id && keys->now.id)
        rc = why_set(&why, -ENOKEY, "the profile '%s' has no keys now", keys->place.name);
    if (may_run && found.command)
        keys->pause_until = clock_now() + COMMAND_PAUSE;
    if (!rc)
        adopt(keys, &found, expires);
    const bool news = rc && rc != -EAGAIN && strcmp(keys->failure.text, why.text);
    if (rc != -EAGAIN)
        why_set(&keys->failure, 0, "%s", rc ? why.text : "");
    const bool changed = keys->number != before;
    keys->renewing = false;
    pthread_cond_broadcast(&keys->renewed);
    pthread_mutex_unlock(&keys->lock);
    if (news)
        log_warning("cannot renew the S3 keys: %s", why.text);
    if (changed)
        log_info("renewed the S3 keys of the profile '%s'", keys->place.name);
    pthread_mutex_lock(&keys->lock);
}

static void add_header(struct curl_slist **headers, const char *name, const char *value)
{
    auto_free char *line = text_format("%s: %s", name, value);

    *headers = must(libcurl.curl_slist_append(*headers, line));
}

uint64_t keys_sign(struct keys *keys, const char *region, CURL *handle, struct curl_slist **headers)
{
    auto_free char *scope = text_format("aws:amz:%s:s3", region);

    pthread_mutex_lock(&keys->lock);
    while (keys->renewing && clock_wall() >= keys->expires)
        condition_wait(&keys->renewed, &keys->lock, FOREVER);
    if (!keys->renewing && clock_wall() >= keys->renew_at && clock_now() >= keys->pause_until)
        renew(keys);
    if (keys->first.ca_file)
        libcurl.curl_easy_setopt(handle, CURLOPT_CAINFO, keys->first.ca_file);
    if (keys->now.id) {
        libcurl.curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, scope);
        libcurl.curl_easy_setopt(handle, CURLOPT_USERNAME, keys->now.id);
        libcurl.curl_easy_setopt(handle, CURLOPT_PASSWORD, keys->now.secret);
        add_header(headers, "x-amz-content-sha256", "UNSIGNED-PAYLOAD");
        if (keys->now.token)
            add_header(headers, "x-amz-security-token", keys->now.token);
    }
    const uint64_t number = keys->number;
    pthread_mutex_unlock(&keys->lock);
    return number;
}

static bool says_expired(const struct reply *reply)
{
    return !strcmp(reply->code, "ExpiredToken") || !strcmp(reply->code, "TokenRefreshRequired");
}

/* MinIO forgets temporary keys when they expire. */
static bool says_unknown(const struct reply *reply)
{
    return !strcmp(reply->code, "InvalidAccessKeyId") ||
           !strncmp(reply->code, "InvalidToken", strlen("InvalidToken"));
}

/* The answer to a HEAD has no code. */
bool keys_suspect(const struct reply *reply)
{
    return reply->status == 403 ||
           (reply->status == 400 && (!*reply->code || says_expired(reply) || says_unknown(reply)));
}

bool keys_renew(struct keys *keys, uint64_t used)
{
    pthread_mutex_lock(&keys->lock);
    const bool joins = keys->renewing, fixed = keys->now.id && !keys->now.file;
    while (keys->renewing && keys->number == used)
        condition_wait(&keys->renewed, &keys->lock, FOREVER);
    if (!joins && !fixed && keys->number == used)
        renew(keys);
    const bool others = keys->number != used;
    pthread_mutex_unlock(&keys->lock);
    return others;
}

/* Needs the lock. */
static char *advise(const struct keys *keys, bool expired)
{
    const struct profile_place *place = &keys->place;
    const struct profile *now = &keys->now;

    if (*keys->failure.text)
        return text_format("%s", keys->failure.text);
    if (now->unsupported)
        return text_format("%s", now->unsupported);
    if (!now->id)
        return text_format("no S3 keys were found; set AWS_ACCESS_KEY_ID and "
                           "AWS_SECRET_ACCESS_KEY, or put them under [%s] in %s",
                           place->name, place->credentials);
    if (!now->file)
        return text_format("%s", expired
                                     ? "those in the environment cannot be renewed; with new "
                                       "ones, run 'stagefs umount --force' and 'stagefs recover'"
                                     : "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
                                       "what they may do");
    if (!expired)
        return text_format("check the keys of the profile '%s' in %s, and what they may do",
                           place->name, now->file);
    return text_format(now->command ? "the credential_process of the profile '%s' in %s gives no "
                                      "newer ones; log in again"
                                    : "write new ones for the profile '%s' into %s",
                       place->name, now->file);
}

int keys_explain(struct keys *keys, const struct reply *reply, int rc)
{
    pthread_mutex_lock(&keys->lock);
    const bool sure = says_expired(reply) || clock_wall() >= keys->expires;
    const bool likely = keys->now.token && says_unknown(reply);
    const bool maybe = keys->now.token && !*reply->code && reply->status == 400;
    auto_free char *advice = advise(keys, sure || likely || maybe);
    pthread_mutex_unlock(&keys->lock);

    /* A bare 400 has other causes too. */
    if (reply->status == 400 && !*reply->code && !sure && !maybe)
        return rc;
    return why_set(origin_detail(), sure || likely ? -EKEYEXPIRED : rc, "%s; %s%s",
                   origin_detail()->text,
                   sure     ? "the S3 keys have expired: "
                   : likely ? "the temporary S3 keys have expired, or were revoked: "
                   : maybe  ? "the S3 keys may have expired: "
                            : "",
                   advice);
}
