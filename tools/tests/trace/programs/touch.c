// Touches a chunk on each marked line.

#include <stdint.h>
#include <string.h>

// The compiler cannot know it, so it leaves the calls to the C library.
static volatile size_t length = 8000;

uint64_t touch(uint64_t *words, size_t chunk) {
    uint64_t copy[1000];
    words[0] = 7;                                      // faults here
    memcpy(copy, words + chunk, length);               // faults
    memset(words + 2 * chunk, 0, length);              // faults
    size_t letters = strlen((char *)(words + 3 * chunk)); // faults
    return letters + copy[letters];
}
