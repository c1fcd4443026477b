/* The input is a stream of control messages. Each that is read must survive being sent on. */
#include <errno.h>
#include <sys/socket.h>

#include "daemon/control/control.h"
#include "fuzz/fuzz.h"
#include "util/text.h"

#define LIMIT 4096 /* low, so that the fuzzer passes it */

static void check_message(json_t *message)
{
    json_auto_t *again = NULL;
    const char *key;
    json_t *value;
    int pair[2];

    json_object_foreach(message, key, value)
    {
        auto_free char *text = message_text(message, key);
        auto_free char *escaped = text_escape(text ?: ""), *back = text_unescape(escaped);
        REQUIRE(!text == !json_is_string(value) && !strcmp(back, text ?: ""));
        REQUIRE(!message_number(message, key) || json_is_number(value));
    }
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    REQUIRE(!control_write(pair[0], json_incref(message)));
    REQUIRE(!control_read(pair[1], CONTROL_REQUEST_LIMIT, &again) && json_equal(message, again));
    close(pair[0]);
    close(pair[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    int pair[2], rc;

    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    REQUIRE(send(pair[0], bytes, size, MSG_DONTWAIT) >= 0);
    close(pair[0]);
    do {
        json_auto_t *message = NULL;
        if (!(rc = control_read(pair[1], LIMIT, &message)))
            check_message(message);
    } while (!rc || rc == -EBADMSG);
    REQUIRE(rc == -EPIPE || rc == -EMSGSIZE);
    close(pair[1]);
    return 0;
}
