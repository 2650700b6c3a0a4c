// Declarations that the mocks of libcuda and libcufile share. The mocks are only for tests.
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
            fprintf(stderr, "CUDA mock: %s: %s\n", __func__, why);                             \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

// Adds to a counter that the tests can read.
void mock_count(const char *name, int64_t change);
// Counts a call, and says whether a test wants it to fail.
bool mock_fails(const char *name);
// Returns where the CPU can access a range's bytes. Checks the bounds, and for device memory the
// context.
char *mock_resolve(uintptr_t address, size_t len);
// Whether an address is in the memory of a device.
bool mock_is_device(uintptr_t address);
