// A strict mock for libcufile, on top of the mock for the driver.
#include "mock.h"
#include <errno.h>
#include <fcntl.h>

enum { NOT_INITIALIZED = 5001, IO_NOT_SUPPORTED = 5008, DIO_NOT_SET = 5020, PINNING_FAILED = 5036 };

typedef struct {
    int code, cuda;
} CuFileError;

typedef struct {
    int type;
    union {
        int fd;
        void *handle;
    };
    void *operations;
} CuFileDescriptor;

static bool opened;
// tensortier registers at most one allocation of each device with cuFile.
static struct {
    uintptr_t start;
    size_t len;
} pinned[2];
static __thread bool thread_counted;

CuFileError cuFileDriverOpen(void) {
    opened = !mock_fails(__func__);
    return (CuFileError){.code = opened ? 0 : NOT_INITIALIZED};
}

CuFileError cuFileHandleRegister(int **handle, CuFileDescriptor *description) {
    REQUIRE(opened && description->type == 1 && !description->operations, "bad arguments");
    if (mock_fails(__func__)) return (CuFileError){.code = IO_NOT_SUPPORTED};
    if (!(fcntl(description->fd, F_GETFL) & O_DIRECT)) return (CuFileError){.code = DIO_NOT_SET};
    // The real library also handles unaligned transfers, so the file is reopened without O_DIRECT.
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", description->fd);
    *(*handle = malloc(sizeof(int))) = open(path, fcntl(description->fd, F_GETFL) & O_ACCMODE);
    mock_count("files", 1);
    return (CuFileError){0};
}

void cuFileHandleDeregister(int *handle) {
    REQUIRE(close(*handle) == 0, "no such file");
    free(handle);
    mock_count("files", -1);
}

CuFileError cuFileBufRegister(uintptr_t start, size_t len, int flags) {
    int at = pinned[0].len > 0;
    REQUIRE(opened && !pinned[at].len && flags == 0, "bad arguments");
    mock_resolve(start, len);
    if (mock_fails(__func__)) return (CuFileError){.code = PINNING_FAILED};
    pinned[at].start = start;
    pinned[at].len = len;
    return (CuFileError){0};
}

CuFileError cuFileBufDeregister(uintptr_t start) {
    int at = start == pinned[1].start;
    REQUIRE(pinned[at].len && start == pinned[at].start, "it is not registered");
    pinned[at].len = 0;
    return (CuFileError){0};
}

static ssize_t transfer(bool reading, int *handle, uintptr_t base, size_t len, off_t offset, off_t skip) {
    for (int at = 0; at < 2; at++) {
        REQUIRE(base == pinned[at].start || base + skip - pinned[at].start >= pinned[at].len,
                "registered memory must be named by its base");
    }
    char *bytes = mock_resolve(base + skip, len);
    mock_count("file threads", !thread_counted);
    thread_counted = true;
    if (mock_fails(reading ? "cuFileRead" : "cuFileWrite")) {
        errno = EIO;
        return -1;
    }
    // The real library may transfer less than it is asked to, so the mock stops at 600 KiB.
    len = len > 600 << 10 ? 600 << 10 : len;
    ssize_t moved = reading ? pread(*handle, bytes, len, offset) : pwrite(*handle, bytes, len, offset);
    bool on_device = bytes != (char *)base + skip;
    mock_count(!on_device ? "file bytes of host" : reading ? "file bytes to device" : "file bytes from device", moved);
    return moved;
}

ssize_t cuFileRead(int *handle, uintptr_t base, size_t len, off_t offset, off_t skip) {
    return transfer(true, handle, base, len, offset, skip);
}

ssize_t cuFileWrite(int *handle, uintptr_t base, size_t len, off_t offset, off_t skip) {
    return transfer(false, handle, base, len, offset, skip);
}
