#include <errno.h>

#include "origin/remote/libraries.h"
#include "origin/remote/remote.h"
#include "util/cleanup.h"

_Static_assert(HASH_MOST_SIZE >= EVP_MAX_MD_SIZE, "any algorithm's result must fit");

struct hash {
    EVP_MD_CTX *context;
};

int hash_load(struct why *why)
{
    return libraries_load_crypto(why);
}

struct hash *hash_new(const char *algorithm)
{
    const EVP_MD *type = libcrypto.EVP_get_digestbyname(algorithm);
    struct hash *hash = NEW(struct hash);

    hash->context = must(libcrypto.EVP_MD_CTX_new());
    if (type && libcrypto.EVP_DigestInit_ex(hash->context, type, NULL))
        return hash;
    hash_free(hash);
    return NULL;
}

void hash_free(struct hash *hash)
{
    if (hash)
        libcrypto.EVP_MD_CTX_free(hash->context);
    free(hash);
}

int hash_add(struct hash *hash, const void *bytes, size_t size)
{
    return libcrypto.EVP_DigestUpdate(hash->context, bytes, size) ? 0 : -EIO;
}

int hash_finish(struct hash *hash, unsigned char sum[HASH_MOST_SIZE])
{
    return libcrypto.EVP_DigestFinal_ex(hash->context, sum, NULL) ? 0 : -EIO;
}
