/* libcurl, expat and libcrypto, loaded on first use. A table may be used from any thread once its
 * load call has returned 0.
 */
#pragma once

#define CURL_DISABLE_TYPECHECK /* its macros cannot call through a pointer */
#include <curl/curl.h>
#include <expat.h>
#include <openssl/evp.h>
#include <openssl/pem.h>

#include "util/lazy.h"

#undef curl_easy_getinfo
#undef curl_easy_setopt

/* clang-format off */
#define CURL_CALLS(X) \
    X(curl_global_init) X(curl_version_info) X(curl_free) X(curl_getdate) \
    X(curl_easy_init) X(curl_easy_reset) X(curl_easy_setopt) X(curl_easy_perform) \
    X(curl_easy_getinfo) X(curl_easy_strerror) X(curl_easy_cleanup) \
    X(curl_easy_escape) X(curl_easy_unescape) X(curl_slist_append) X(curl_slist_free_all) \
    X(curl_url) X(curl_url_set) X(curl_url_get) X(curl_url_cleanup)
#define EXPAT_CALLS(X) \
    X(XML_ParserCreate_MM) X(XML_SetUserData) X(XML_SetElementHandler) \
    X(XML_SetCharacterDataHandler) X(XML_SetStartDoctypeDeclHandler) X(XML_Parse) \
    X(XML_StopParser) X(XML_GetErrorCode) X(XML_ErrorString) X(XML_ParserFree)
#define CRYPTO_CALLS(X) \
    X(EVP_MD_CTX_new) X(EVP_MD_CTX_free) X(EVP_get_digestbyname) \
    X(EVP_DigestInit_ex) X(EVP_DigestUpdate) X(EVP_DigestFinal_ex) X(EVP_EncodeBlock) \
    X(BIO_new_mem_buf) X(BIO_free) X(PEM_read_bio_X509) X(X509_free) X(X509_get0_notAfter) \
    X(X509_cmp_time)

extern struct libcurl { CURL_CALLS(LAZY_POINTER) } libcurl;
extern struct libexpat { EXPAT_CALLS(LAZY_POINTER) } libexpat;
extern struct libcrypto { CRYPTO_CALLS(LAZY_POINTER) } libcrypto;
/* clang-format on */

/* libcurl and expat. */
int libraries_load_web(struct why *why);
int libraries_load_crypto(struct why *why);
