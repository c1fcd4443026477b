/* The most events in one second, to within a tenth of one. Start it zeroed; its owner locks it. */
#pragma once

#include "util/clock.h"

#define PEAK_SLOTS 10

struct peak {
    uint64_t most, recent, slots[PEAK_SLOTS];
    int64_t latest; /* the number of the slot that was last counted in */
};

static inline void peak_count(struct peak *peak, int64_t now)
{
    const int64_t slot = now / (SECOND / PEAK_SLOTS);

    if (peak->latest < slot - PEAK_SLOTS)
        peak->latest = slot - PEAK_SLOTS;
    while (peak->latest < slot) {
        uint64_t *oldest = &peak->slots[++peak->latest % PEAK_SLOTS];
        peak->recent -= *oldest;
        *oldest = 0;
    }
    peak->slots[peak->latest % PEAK_SLOTS]++;
    if (++peak->recent > peak->most)
        peak->most = peak->recent;
}
