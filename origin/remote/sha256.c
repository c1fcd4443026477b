#include <errno.h>
#include <stdio.h>

#include "origin/remote/libraries.h"
#include "origin/remote/remote.h"
#include "util/cleanup.h"

struct sha256 {
    EVP_MD_CTX *context;
};

int sha256_load(struct why *why)
{
    return libraries_load_crypto(why);
}

struct sha256 *sha256_new(void)
{
    struct sha256 *digest = NEW(struct sha256);

    digest->context = must(libcrypto.EVP_MD_CTX_new());
    if (libcrypto.EVP_DigestInit_ex(digest->context, libcrypto.EVP_sha256(), NULL))
        return digest;
    sha256_free(digest);
    return NULL;
}

void sha256_free(struct sha256 *digest)
{
    if (digest)
        libcrypto.EVP_MD_CTX_free(digest->context);
    free(digest);
}

int sha256_add(struct sha256 *digest, const void *bytes, size_t size)
{
    return libcrypto.EVP_DigestUpdate(digest->context, bytes, size) ? 0 : -EIO;
}

int sha256_finish(struct sha256 *digest, char text[SHA256_TEXT_SIZE])
{
    unsigned char sum[SHA256_TEXT_SIZE / 2];

    if (!libcrypto.EVP_DigestFinal_ex(digest->context, sum, NULL))
        return -EIO;
    for (size_t i = 0; i < sizeof sum; i++)
        snprintf(text + 2 * i, 3, "%02x", sum[i]);
    return 0;
}
