/* A state whose changes a rescue archive holds, and making such a state on another node. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "daemon/control/control.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

static const char *const rule_files[] = {"profile", "rules", "rule-lines"};

static char *read_mark(const char *path, const char *mark)
{
    auto_free char *link = path_join(path, mark);
    char name[NAME_MAX];
    ssize_t length = readlink(link, name, sizeof name);

    return length < 0 ? NULL : must(strndup(name, length));
}

/* A symlink appears whole, and needs no room where a filesystem is full. */
static int set_mark(const struct state *state, const char *mark, const char *archive,
                    struct why *why)
{
    auto_free char *link = path_join(state->path, mark);
    auto_close int directory = open(state->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (directory < 0 || symlink(archive, link) < 0)
        return why_set(why, -errno, "cannot make %s: %m", link);
    fsync(directory);
    return 0;
}

char *state_rescued(const char *path)
{
    return read_mark(path, STATE_RESCUED);
}

int state_set_rescued(const struct state *state, const char *archive, struct why *why)
{
    return set_mark(state, STATE_RESCUED, archive, why);
}

char *state_standby(const char *path)
{
    return read_mark(path, STATE_STANDBY);
}

int state_set_standby(const struct state *state, const char *archive, struct why *why)
{
    auto_free char *link = path_join(state->path, STATE_STANDBY);

    unlink(link);
    return archive ? set_mark(state, STATE_STANDBY, archive, why) : 0;
}

int state_describe(const struct state *state, json_t **description, struct why *why)
{
    json_auto_t *all = must(json_pack("{sO}", "identity", state->identity));

    for (size_t i = 0; i < COUNT(rule_files); i++) {
        auto_free char *path = path_join(state->path, rule_files[i]), *text = NULL;
        int rc = file_load(path, RULES_MAX_SIZE, &text, NULL);
        if (rc && rc != -ENOENT)
            return why_set(why, rc, "cannot read %s: %s", path, strerror(-rc));
        json_object_set_new(all, rule_files[i], text_json(text ?: ""));
    }
    *description = TAKE(all);
    return 0;
}

int state_imitate(struct state *state, const json_t *description, const char *origin,
                  struct why *why)
{
    const json_t *identity = json_object_get(description, "identity");
    auto_free char *inputs = message_text(identity, "inputs");
    auto_free char *base = message_text(identity, "inputs_base");
    auto_free char *ca_file = message_text(identity, "ca_file");
    auto_free char *token_file = message_text(identity, "token_file");
    const struct settings settings = {.mountpoint = origin,
                                      .remote = {inputs, ca_file, token_file, .inputs_base = base},
                                      .xattrs = json_is_true(json_object_get(identity, "xattrs"))};

    /* It finishes that state's work, and so removes what that has left under its tag. */
    json_decref(state->identity);
    state->identity = must(json_pack("{sO*}", "tag", json_object_get(identity, "tag")));
    int rc = state_claim(state, &settings, origin, why);

    for (size_t i = 0; !rc && i < COUNT(rule_files); i++) {
        auto_free char *path = path_join(state->path, rule_files[i]);
        auto_free char *text = message_text(description, rule_files[i]) ?: must(strdup(""));
        auto_close int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if ((rc = fd < 0 ? -errno : file_write_at(fd, text, strlen(text), 0)))
            why_set(why, rc, "cannot write %s: %s", path, strerror(-rc));
    }
    return rc;
}
