// Lets a test register memory that a network card then cannot reach, as with PCIe ACS or an IOMMU.
//
// Every provider of libibverbs registers memory through this function. The test's process loads the
// mock globally, so the provider finds this one first.
#include "mock.h"
#include <dlfcn.h>

// tensortier tests each RDMA path with a probe of at most this size, which must still succeed.
enum { PROBE_BYTES = 8192 };

int ibv_cmd_reg_mr(void *domain, void *start, size_t len, uint64_t address, int access, void *region,
                   void *command, size_t command_bytes, void *response, size_t response_bytes) {
    __typeof__(ibv_cmd_reg_mr) *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), __func__);
    REQUIRE(real, "libibverbs has changed");
    bool on_device = mock_is_device((uintptr_t)start);
    if (len > PROBE_BYTES && mock_fails(on_device ? "unreachable device memory" : "unreachable host memory")) len = 1;
    return real(domain, start, len, address, access, region, command, command_bytes, response,
                response_bytes);
}
