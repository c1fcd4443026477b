/* Mounts' status in Prometheus's text format. */
#pragma once

#include <jansson.h>

/* `mounts` is as from inquiry_mounts(). One that does not answer is only a metric. */
void metrics_print(const json_t *mounts);
