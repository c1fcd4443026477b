/* The core's own state. */
#pragma once

#include "stage/core/core.h"
#include "util/map.h"

/* `lock` guards them, and is taken after the stage's. They change only under both. */
struct tasks {
    pthread_mutex_t lock;
    struct map by_pid, by_number; /* -> struct task_root */
    _Atomic unsigned count;
    uint64_t numbers;
    int64_t latest_start;
    struct map lineage; /* pid -> task, for a short while; needs `lock` alone */
    int64_t lineage_since;
    _Atomic unsigned lockers; /* these two need neither */
    _Atomic int64_t lock_taken;
};

/* `lock` guards them, and is taken last. */
struct users {
    pthread_mutex_t lock;
    struct map all;    /* by a hash */
    struct map recent; /* by pid, for a short while */
    int64_t recent_since;
};

struct core_state {
    struct core core;
    pthread_mutex_t lock;
    int64_t locked_at;
    struct lock_use lock_use;
    pthread_cond_t progress;

    struct pool *pools[LANE_COUNT];
    TAILQ_HEAD(job_list, job) after_commit[LANE_COUNT];
    bool has_jobs;

    SLIST_HEAD(, timer) timers;
    pthread_cond_t alarm;
    int64_t alarm_at;

    TAILQ_HEAD(, transfer) transfers;
    struct call_list timed_calls;
    struct timer call_timer;
    struct tasks tasks;
    struct users users;
};

/* Resumes the calls whose deadline has come. */
int64_t calls_expire(struct timer *timer, int64_t now);

const struct origin_user *user_of_daemon(struct core *core);
