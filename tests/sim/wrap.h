/* The linker sends calls of each name in meson.build's list to its WRAP. */
#pragma once

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)
#define REAL(name) __real_##name
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */
