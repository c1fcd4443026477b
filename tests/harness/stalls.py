"""Pauses a test at random, as a busy machine would, to expose one that depends on being fast."""

import random
import time

# Of one test's pauses together, in seconds: well within its time limit.
BUDGET = 40

chance = random.Random()
longest = left = 0


def begin(seconds, seed):
    global longest, left
    longest, left = seconds, BUDGET
    chance.seed(seed)


def stall():
    global left
    if longest and left > 0:
        pause = chance.choice([0, chance.uniform(0, longest), longest])
        left -= pause
        time.sleep(pause)
