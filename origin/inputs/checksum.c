#include "origin/inputs/checksum.h"

#include <ctype.h>
#include <string.h>

#include "util/cleanup.h"

#define HEX "0123456789abcdefABCDEF"
#define BASE64 "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_"
#define MOST_LABEL 12
#define CRC32_DIGITS 8
#define CRC64_DIGITS 16

static const struct algorithm algorithms[] = {
    {"md5", "MD5", 16, "d41d8cd98f00b204e9800998ecf8427e"},
    {"sha1", "SHA-1", 20, "da39a3ee5e6b4b0d3255bfef95601890afd80709"},
    {"sha224", "SHA-224", 28, "d14a028c2a3a2bc9476102bb288234c415a2b01f828ea62ac5b3e42f"},
    {"sha256", "SHA-256", 32, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
    {"sha384", "SHA-384", 48,
     "38b060a751ac96384cd9327eb1b1e36a21fdb71114be07434c0cc7bf63f6e1da"
     "274edebfe76f65fbd51ad2f14898b95b"},
    {"sha512", "SHA-512", 64,
     "cf83e1357eefb8bdf1542850d66d8007d620e4050b5715dc83f4a921d36ce9ce"
     "47d0d13c5d85f2b0ff8318d2877eec2f63b931bd47417a81a538327af927da3e"},
};

const struct algorithm *checksum_algorithm(const char *name, size_t length)
{
    char key[MOST_LABEL + 1] = "";

    if (length > MOST_LABEL)
        return NULL;
    for (size_t from = 0, to = 0; from < length; from++)
        if (!strchr("-_", name[from]))
            key[to++] = tolower((unsigned char)name[from]);
    /* OpenSSL 3 writes SHA2-256. */
    if (!strncmp(key, "sha2", 4) && strlen(key) == 7)
        memmove(key + 3, key + 4, 4);
    for (size_t i = 0; i < COUNT(algorithms); i++)
        if (!strcmp(key, algorithms[i].key))
            return &algorithms[i];
    return NULL;
}

bool checksum_is_foreign(const char *name)
{
    static const char *const starts[] = {"adler", "blake",  "cksum", "crc",   "etag", "md4",
                                         "sha3",  "ripemd", "rmd16", "shake", "sm3",  "xxh"};

    for (size_t i = 0; i < COUNT(starts); i++)
        if (!strncasecmp(name, starts[i], strlen(starts[i])))
            return true;
    return false;
}

void checksum_set(struct checksum *sum, const struct algorithm *algorithm,
                  const unsigned char *bytes)
{
    char *out = sum->text;

    sum->algorithm = algorithm;
    for (size_t i = 0; i < algorithm->size; i++) {
        *out++ = HEX[bytes[i] / 16];
        *out++ = HEX[bytes[i] % 16];
    }
    *out = 0;
}

/* Either alphabet: the one for URLs ends in "-_". */
static void decode_base64(const char *text, size_t length, unsigned char *bytes)
{
    unsigned bits = 0, count = 0;

    for (size_t i = 0; i < length; i++) {
        unsigned value = strchr(BASE64, text[i]) - &BASE64[0];
        bits = bits << 6 | (value < 64 ? value : value - 2);
        if ((count += 6) >= 8)
            *bytes++ = bits >> (count -= 8);
    }
}

/* Without `expected`, only its padding tells base64 from a name. */
static bool decode(const char *text, const struct algorithm *expected, struct checksum *sum)
{
    size_t length = strlen(text);
    bool hex = strspn(text, HEX) == length;
    size_t digits = hex ? length : strspn(text, BASE64), padding = strspn(text + digits, "=");

    if (digits + padding != length || (padding ? length % 4 : !hex && !expected))
        return false;
    for (const struct algorithm *each = algorithms; each < algorithms + COUNT(algorithms); each++) {
        unsigned char bytes[HASH_MOST_SIZE] = {0};
        if ((expected && each != expected) ||
            digits != (hex ? 2 * each->size : (4 * each->size + 2) / 3))
            continue;
        if (!sum || (sum->algorithm && sum->algorithm->size >= each->size))
            return true;
        if (hex) {
            sum->algorithm = each;
            for (size_t i = 0; i <= length; i++)
                sum->text[i] = text[i] ? text[i] | ('a' ^ 'A') : 0;
        } else {
            decode_base64(text, digits, bytes);
            checksum_set(sum, each, bytes);
        }
        return true;
    }
    return false;
}

enum checksum_is checksum_read(const char *text, const struct algorithm *expected,
                               struct checksum *best)
{
    if (decode(text, expected, best))
        return CHECKSUM_GOOD;

    size_t length = strlen(text), label = strcspn(text, ":="), dash = strcspn(text, "-");
    const struct algorithm *named = text[label] ? checksum_algorithm(text, label) : NULL;
    if (named) {
        text += label + 1;
        return decode(text + strspn(text, " "), named, best) ? CHECKSUM_GOOD : CHECKSUM_DAMAGED;
    }
    /* As in HTML's integrity attribute. */
    if (text[dash] && (named = checksum_algorithm(text, dash)) &&
        decode(text + dash + 1, named, best))
        return CHECKSUM_GOOD;
    if (text[label] && label <= MOST_LABEL && checksum_is_foreign(text))
        return CHECKSUM_FOREIGN;
    if (expected)
        return isdigit((unsigned char)*text) || length > CRC64_DIGITS ? CHECKSUM_DAMAGED
                                                                      : CHECKSUM_NONE;
    if (strspn(text, HEX) != length)
        return CHECKSUM_NONE;
    if (length == CRC32_DIGITS || length == CRC64_DIGITS)
        return CHECKSUM_FOREIGN;
    return length > CRC64_DIGITS ? CHECKSUM_DAMAGED : CHECKSUM_NONE;
}
