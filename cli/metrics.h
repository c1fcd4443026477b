/* Mounts' status in Prometheus's text format. */
#pragma once

#include <jansson.h>

/* `statuses` holds status replies; for a mount that gave none, just "mountpoint" and "state". */
void metrics_print(const json_t *statuses);
