// What the stand-ins for libcuda and libcufile share. They are test code, never a back end.
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A misuse of the driver ends the process, so that no caller can overlook it.
#define REQUIRE(holds, why)                                                                        \
    do {                                                                                           \
        if (!(holds)) {                                                                            \
            fprintf(stderr, "CUDA stand-in: %s: %s\n", __func__, why);                             \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

// Adds to a counter that the tests can read.
void stand_in_count(const char *name, int64_t change);
// Counts a call, and says whether a test wants it to fail.
bool stand_in_fails(const char *name);
// Where the bytes of a range really are. It checks bounds, and for device memory the context.
char *stand_in_resolve(uintptr_t address, size_t len);
// Whether an address is in the memory of a device.
bool stand_in_is_device(uintptr_t address);
