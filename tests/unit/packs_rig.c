#include "tests/unit/packs_rig.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/kinds/kinds.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

char *rig_top;
struct origin *rig_origin;
struct node nodes[NODES];

static char *last_pack, *last_shown;

static struct node node_new(uint64_t budget)
{
    struct pack_store *store = pack_store_new(rig_origin, budget, false);

    return (struct node){store, pack_view_new(store, ""), .fd = -1, .uid = geteuid()};
}

static void node_free(struct node *node)
{
    pack_batch_free(node->batch);
    cleanup_close(&node->fd);
    pack_view_free(node->view);
    pack_store_free(node->store);
}

int packs_setup(void **state)
{
    rig_top = must(strdup("/dev/shm/packs-XXXXXX"));
    assert_non_null(mkdtemp(rig_top));
    assert_int_equal(origin_open(rig_top, &(struct origin_options){0}, &rig_origin, NULL), 0);
    for (size_t i = 0; i < NODES; i++)
        nodes[i] = node_new(i ? 0 : 8 << 20);
    return 0;
}

int packs_teardown(void **state)
{
    for (size_t i = 0; i < NODES; i++)
        node_free(&nodes[i]);
    origin_close(rig_origin);
    file_remove_tree(rig_top);
    free(TAKE(rig_top));
    free(TAKE(last_pack));
    free(TAKE(last_shown));
    return 0;
}

static char *temporary_of(const struct node *node)
{
    return text_format("%s/.new-%td", rig_top, node - nodes);
}

void node_begin(struct node *node)
{
    auto_free char *path = temporary_of(node);

    assert_int_equal(pack_view_refresh(node->view, NULL, NULL), 0);
    node->fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600);
    assert_int_equal(pack_batch_new(node->view, node->fd, node->uid, getegid(), &node->batch), 0);
}

int node_try(struct node *node, const char *change)
{
    auto_free char *copy = must(strdup(change + (*change == ' ')));
    char *rest = copy;
    const char *verb = strsep(&rest, " "), *path = strsep(&rest, " "), *last = rest ?: "";
    bool has_two = !strcmp(verb, "mv") || !strcmp(verb, "ln");
    struct origin_attrs attrs = {ORIGIN_SET_MODE, S_IFREG | 0644, node->uid, getegid()};
    struct pack_batch *batch = node->batch;
    struct pack_entry old;
    const struct version *seen =
        pack_batch_lookup(batch, has_two ? last : path, &old) ? NULL : &old.st.version;

    if (!strcmp(verb, "mv"))
        return pack_batch_rename(batch, path, last, seen, NULL);
    if (!strcmp(verb, "ln"))
        return pack_batch_link(batch, path, last, seen, NULL);
    if (!strcmp(verb, "rm"))
        return pack_batch_remove(batch, path, seen);
    if (!strcmp(verb, "chmod")) {
        attrs.mode = strtoul(last, NULL, 8);
        return pack_batch_setattr(batch, path, &attrs, NULL);
    }
    if (!strcmp(verb, "mkdir")) {
        attrs.mode = S_IFDIR | 0755;
        return pack_batch_mkdir(batch, path, &attrs, NULL);
    }
    if (!strcmp(verb, "symlink"))
        attrs.mode = S_IFLNK | 0777;
    return pack_batch_put(batch, path, &attrs, last, strlen(last), seen, NULL);
}

void node_change(struct node *node, const char *changes)
{
    auto_free char *copy = must(strdup(changes));

    for (char *rest = copy, *change; (change = strsep(&rest, ","));) {
        int rc = node_try(node, change);
        if (rc)
            fail_msg("%s: %s", change, strerror(-rc));
    }
}

const char *node_publish(struct node *node)
{
    static int64_t time;
    auto_free char *name = pack_name("node", ++time), *temporary = temporary_of(node);
    uint32_t mode;

    assert_int_equal(pack_batch_finish(node->batch, &mode), 0);
    pack_batch_free(TAKE(node->batch));
    assert_int_equal(fchmod(node->fd, mode) || fchown(node->fd, node->uid, -1), 0);
    close(TAKE_FD(node->fd));
    free(last_pack);
    last_pack = path_join(rig_top, name);
    assert_int_equal(rename(temporary, last_pack), 0);
    assert_int_equal(pack_view_refresh(node->view, NULL, NULL), 0);
    return last_pack;
}

const char *node_commit(struct node *node, const char *changes)
{
    node_begin(node);
    node_change(node, changes);
    return node_publish(node);
}

static int copy_out(void *context, const void *bytes, size_t size, uint64_t offset)
{
    memcpy((char *)context + offset, bytes, size);
    return 0;
}

char *node_read(struct node *node, const struct pack_entry *entry)
{
    auto_free char *text = must(calloc(1, entry->st.version.size + 1));

    return pack_read(node->view, entry, 0, entry->st.version.size, copy_out, text) ? NULL
                                                                                   : TAKE(text);
}

struct showing {
    struct node *node;
    FILE *out;
    const char *path, *label;
};

static int show(void *context, const char *name, const struct pack_entry *entry)
{
    const struct showing *showing = context;
    const char *suffix = strstr(name, ".conflict-packed-");
    auto_free char *path = path_join(showing->path, name), *text = NULL;
    auto_free char *label =
        text_format("%s%.*s%s%s", showing->label, suffix ? (int)(suffix - name) : 255, name,
                    suffix ? "!" : "", S_ISDIR(entry->st.version.mode) ? "/" : "");
    struct pack_view *view = showing->node->view;
    struct pack_entry found;

    assert_int_equal(pack_lookup(view, path, &found), 0);
    assert_memory_equal(&found.st.version, &entry->st.version, sizeof found.st.version);
    fprintf(showing->out, " %s", label);
    if (S_ISDIR(entry->st.version.mode))
        return pack_list(view, path, show,
                         &(struct showing){showing->node, showing->out, path, label});
    if (S_ISLNK(entry->st.version.mode))
        assert_int_equal(pack_readlink(view, path, &text), 0);
    else
        text = node_read(showing->node, entry);
    fprintf(showing->out, "%s%s", S_ISLNK(entry->st.version.mode) ? "->" : "=", text ?: "error");
    return 0;
}

static int by_text(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void sort_words(char *text)
{
    auto_free char *copy = must(strdup(text));
    auto_free char **words = must(calloc(strlen(text) + 1, sizeof(char *)));
    size_t count = 0;

    for (char *rest = copy; rest;)
        words[count++] = strsep(&rest, " ");
    qsort(words, count, sizeof *words, by_text);
    for (size_t i = 0; i < count; i++) {
        text = mempcpy(text, words[i], strlen(words[i]));
        *text++ = i + 1 < count ? ' ' : 0;
    }
}

const char *shown(void)
{
    struct node cold = node_new(1 << 20);
    size_t size;

    free(last_shown);
    FILE *out = must(open_memstream(&last_shown, &size));
    assert_int_equal(pack_view_refresh(cold.view, NULL, NULL), 0);
    if (pack_list(cold.view, "", show, &(struct showing){&cold, out, "", ""}) < 0)
        fprintf(out, " error");
    fclose(out);
    node_free(&cold);
    sort_words(last_shown);
    return last_shown + !!size;
}
