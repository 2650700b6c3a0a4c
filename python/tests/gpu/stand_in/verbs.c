// Lets a test register memory that a network card then cannot reach, as with PCIe ACS or an IOMMU.
//
// Every provider of libibverbs registers memory through this function. The test's process loads the
// stand-in globally, so the provider finds this one first.
#include "stand_in.h"
#include <dlfcn.h>

// A probe of a path is no larger, and so still gets through.
enum { PROBE_BYTES = 8192 };

int ibv_cmd_reg_mr(void *domain, void *start, size_t len, uint64_t address, int access, void *region,
                   void *command, size_t command_bytes, void *response, size_t response_bytes) {
    __typeof__(ibv_cmd_reg_mr) *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), __func__);
    REQUIRE(real, "libibverbs has changed");
    bool on_device = stand_in_is_device((uintptr_t)start);
    if (len > PROBE_BYTES && stand_in_fails(on_device ? "reach of devices" : "reach of the host")) len = 1;
    return real(domain, start, len, address, access, region, command, command_bytes, response,
                response_bytes);
}
