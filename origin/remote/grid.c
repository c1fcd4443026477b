#include "origin/remote/grid.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/libraries.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_PEM MIB
#define AUTHORITIES "/etc/grid-security/certificates"
/* RFC 6750, section 2.1; after these may come equals signs. */
#define TOKEN_BYTES "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~+/"

enum {
    TOKEN_VARIABLE,
    TOKEN_FILE,
    TOKEN_RUNTIME,
    TOKEN_TMP,
    PROXY,
    CERTIFICATE,
    KEY,
    PLACES
};

struct place {
    char *name;   /* a file's absolute path, or a variable; NULL if there is no such place */
    char *text;   /* if it is not to be read again */
    bool guessed; /* nobody has named it, so another user may have put it there */
};

struct grid {
    struct place places[PLACES];

    pthread_mutex_t lock;
    uint64_t parsed; /* the hash of the text that `leaf` is from; reading it is slow */
    X509 *leaf;
};

const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

char *token_trim(const char *text)
{
    const char *blank = " \f\n\r\t\v";
    size_t size = 0;

    text += text_bom(text);
    text += strspn(text, blank);
    while (text[size] > ' ' && text[size] < 0x7f)
        size++;
    return text[size + strspn(text + size, blank)] ? NULL : must(strndup(text, size));
}

/* A daemon leaves its directory. Links stay unresolved, since a renewal may swap one. */
static char *absolute(const char *path)
{
    auto_free char *here = *path == '/' ? NULL : getcwd(NULL, 0);

    return here ? text_format("%s/%s", here, path) : must(strdup(path));
}

static int read_place(const struct place *place, size_t most, char **text)
{
    struct stat st;

    if (place->text) {
        *text = must(strdup(place->text));
        return 0;
    }
    if (!place->name || (place->guessed && (lstat(place->name, &st) < 0 || st.st_uid != geteuid())))
        return -ENOENT;
    return file_load(place->name, most, text, NULL);
}

static bool lies_in(const char *path, const char *mountpoint)
{
    auto_free char *real = realpath(path, NULL);

    return mountpoint && *mountpoint == '/' &&
           (path_within(path + 1, mountpoint + 1) ||
            (real && path_within(real + 1, mountpoint + 1)));
}

/* The daemon must never wait for its own mount, and a pipe can be read only once. */
static struct place file_place(const char *path, bool guessed, const char *mountpoint)
{
    struct place place = {path ? absolute(path) : NULL, .guessed = guessed};
    struct stat st;

    if (!path || !(lies_in(place.name, mountpoint) || (!stat(path, &st) && S_ISFIFO(st.st_mode))))
        return place;
    if (read_place(&place, MOST_PEM, &place.text))
        place.text = must(strdup(""));
    else
        log_info("%s is read only once, so a renewal will not be seen", place.name);
    return place;
}

static struct place usual_place(const char *directory, const char *name, const char *mountpoint)
{
    auto_free char *path = directory ? text_format("%s/%s_u%u", directory, name, geteuid()) : NULL;

    return file_place(path, true, mountpoint);
}

struct grid *grid_open(const char *mountpoint)
{
    const char *token = variable("BEARER_TOKEN"), *proxy = variable("X509_USER_PROXY");
    struct grid *grid = NEW(struct grid);
    struct place *places = grid->places;

    if (token)
        places[TOKEN_VARIABLE] = (struct place){must(strdup("BEARER_TOKEN")), must(strdup(token))};
    places[TOKEN_FILE] = file_place(variable("BEARER_TOKEN_FILE"), false, mountpoint);
    places[TOKEN_RUNTIME] = usual_place(variable("XDG_RUNTIME_DIR"), "bt", mountpoint);
    places[TOKEN_TMP] = usual_place("/tmp", "bt", mountpoint);
    places[PROXY] =
        proxy ? file_place(proxy, false, mountpoint) : usual_place("/tmp", "x509up", mountpoint);
    places[CERTIFICATE] = file_place(variable("X509_USER_CERT"), false, mountpoint);
    places[KEY] = file_place(variable("X509_USER_KEY"), false, mountpoint);
    pthread_mutex_init(&grid->lock, NULL);
    return grid;
}

void grid_close(struct grid *grid)
{
    if (!grid)
        return;
    for (size_t i = 0; i < PLACES; i++) {
        free(grid->places[i].name);
        free(grid->places[i].text);
    }
    if (grid->leaf)
        libcrypto.X509_free(grid->leaf);
    pthread_mutex_destroy(&grid->lock);
    free(grid);
}

static bool is_token(const char *text)
{
    size_t size = strspn(text, TOKEN_BYTES);

    return size && !text[size + strspn(text + size, "=")];
}

int grid_token(const struct grid *grid, char **token, const char **source, struct why *why)
{
    for (const struct place *place = grid->places; place <= grid->places + TOKEN_TMP; place++) {
        auto_free char *text = NULL;
        int rc = read_place(place, MOST_TOKEN, &text);
        if (rc && rc != -ENOENT)
            return why_set(why, -EACCES, "cannot read the token file %s: %s", place->name,
                           strerror(-rc));
        auto_free char *found = token_trim(text ?: "");
        if (found && !*found)
            continue;
        if (!found || !is_token(found))
            return why_set(why, -EACCES, "%s must hold one bearer token and nothing else",
                           place->name);
        *token = TAKE(found);
        *source = place->name;
        break;
    }
    return 0;
}

/* A server ends the connection at an expired one, even if it needs none. */
static int check_time(struct grid *grid, const struct certificate *certificate, struct why *flaw)
{
    uint64_t hash = text_hash(0, certificate->chain, strlen(certificate->chain));
    int rc = libraries_load_crypto(flaw);

    if (rc)
        return rc;
    pthread_mutex_lock(&grid->lock);
    if (TAKE_AS(grid->parsed, hash) != hash) {
        BIO *bytes = must(libcrypto.BIO_new_mem_buf(certificate->chain, -1));
        libcrypto.X509_free(grid->leaf);
        grid->leaf = libcrypto.PEM_read_bio_X509(bytes, NULL, NULL, NULL);
        libcrypto.BIO_free(bytes);
    }
    if (!grid->leaf)
        rc = why_set(flaw, -EINVAL, "%s holds no certificate in PEM form", certificate->source);
    else if (libcrypto.X509_cmp_time(libcrypto.X509_get0_notAfter(grid->leaf), NULL) < 0)
        rc = why_set(flaw, -EKEYEXPIRED, "the certificate %s has expired; renew it",
                     certificate->source);
    pthread_mutex_unlock(&grid->lock);
    return rc;
}

static int read_pem(const struct place *place, char **text, struct why *flaw)
{
    int rc = read_place(place, MOST_PEM, text);

    if (rc && place->name && !(rc == -ENOENT && place->guessed))
        why_set(flaw, rc, "cannot read %s: %s", place->name, strerror(-rc));
    return rc;
}

/* An empty file, such as /dev/null, is how users say that they want none. */
static int read_certificate(struct grid *grid, const struct place *chain, const struct place *key,
                            struct certificate *found, struct why *flaw)
{
    found->source = chain->name;
    if (read_pem(chain, &found->chain, flaw) || !*found->chain)
        return -ENOENT;
    if (key == chain)
        found->key = must(strdup(found->chain));
    int rc = (found->key ? 0 : read_pem(key, &found->key, flaw)) ?: check_time(grid, found, flaw);
    if (rc)
        return rc;
    if (!strstr(found->key, "PRIVATE KEY-----"))
        return why_set(flaw, -EINVAL, "%s holds no key in PEM form; name it with X509_USER_KEY",
                       key->name);
    if (strstr(found->key, "ENCRYPTED"))
        return why_set(flaw, -EINVAL,
                       "the key %s needs a pass phrase; make a proxy, as with voms-proxy-init",
                       key->name);
    return 0;
}

struct certificate grid_certificate(struct grid *grid, struct why *flaw)
{
    const struct place *places = grid->places;
    const struct place *key = &places[places[KEY].name ? KEY : CERTIFICATE];
    struct certificate found = {0};
    struct why second = {""};

    *flaw = second;
    if (!read_certificate(grid, &places[PROXY], &places[PROXY], &found, flaw))
        return found;
    certificate_clear(&found);
    if (read_certificate(grid, &places[CERTIFICATE], key, &found, &second))
        certificate_clear(&found);
    if (found.chain || !*flaw->text)
        *flaw = second;
    return found;
}

void certificate_clear(struct certificate *certificate)
{
    free(certificate->chain);
    free(certificate->key);
    *certificate = (struct certificate){0};
}

char *grid_authorities(void)
{
    const char *named = variable("X509_CERT_DIR");

    return named || !access(AUTHORITIES, X_OK) ? absolute(named ?: AUTHORITIES) : NULL;
}
