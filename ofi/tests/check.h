/* Assertions and test data for the C programs. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define EQUAL(actual, expected)                                                               \
    do {                                                                                      \
        long long actual_ = (long long)(actual), expected_ = (long long)(expected);           \
        if (actual_ != expected_) {                                                           \
            fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", __FILE__, __LINE__, #actual,     \
                    actual_, expected_);                                                      \
            _Exit(1);                                                                         \
        }                                                                                     \
    } while (0)
#define CHECK(fact) EQUAL(!!(fact), 1)
#define OK(call) EQUAL(call, 0)

/* Depends on all of the offset, so that a misplaced piece shows. */
static inline uint8_t pattern_at(size_t at, unsigned seed)
{
    return (uint8_t)(((at + 1) * 0x9e3779b97f4a7c15ull >> 56) + seed * 37);
}

static inline void *fill(void *buffer, size_t len, unsigned seed)
{
    for (size_t at = 0; at < len; at++)
        ((uint8_t *)buffer)[at] = pattern_at(at, seed);
    return buffer;
}

static inline void *patterned(size_t len, unsigned seed)
{
    return fill(malloc(len + 1), len, seed);
}

/* How many leading bytes are those of `fill`. */
static inline size_t intact(const void *buffer, size_t len, unsigned seed)
{
    size_t at = 0;
    while (at < len && ((const uint8_t *)buffer)[at] == pattern_at(at, seed))
        at++;
    return at;
}
#define VERIFY(buffer, len, seed) EQUAL(intact(buffer, len, seed), len)
