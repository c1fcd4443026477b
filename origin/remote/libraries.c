#include "origin/remote/libraries.h"

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>

#if OPENSSL_VERSION_NUMBER >= 0x30000000
#define CRYPTO_LIBRARY "libcrypto.so." OPENSSL_MSTR(OPENSSL_SHLIB_VERSION)
#else
#define CRYPTO_LIBRARY "libcrypto.so." SHLIB_VERSION_NUMBER
#endif

struct libcurl libcurl;
struct libexpat libexpat;
struct libcrypto libcrypto;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int load_web(struct why *why)
{
    int rc = lazy_load("libcurl.so.4", (const char *[]){CURL_CALLS(LAZY_NAME) NULL}, &libcurl, why);

    if (!rc)
        rc = lazy_load("libexpat.so.1", (const char *[]){EXPAT_CALLS(LAZY_NAME) NULL}, &libexpat,
                       why);
    if (!rc && libcurl.curl_global_init(CURL_GLOBAL_DEFAULT))
        rc = why_set(why, -ELIBBAD, "libcurl cannot start; check that the curl command works");
    return rc;
}

static int load_crypto(struct why *why)
{
    return lazy_load(CRYPTO_LIBRARY, (const char *[]){CRYPTO_CALLS(LAZY_NAME) NULL}, &libcrypto,
                     why);
}

static int load_once(int (*load)(struct why *), bool *loaded, struct why *why)
{
    pthread_mutex_lock(&lock);
    int rc = *loaded ? 0 : load(why);
    *loaded = !rc;
    pthread_mutex_unlock(&lock);
    return rc;
}

int libraries_load_web(struct why *why)
{
    static bool loaded;

    return load_once(load_web, &loaded, why);
}

int libraries_load_crypto(struct why *why)
{
    static bool loaded;

    return load_once(load_crypto, &loaded, why);
}
