// A strict mock of the CUDA driver, with two devices of 1 GiB.
//
// Device addresses fault if the CPU touches them. Queued work happens only when its stream or
// event is waited on. Calls that wait for a whole device do not exist.
//
// CUDA_MOCK_DIR    gets a file for each process, with its counters and its pending faults.
// CUDA_MOCK_FAIL   names calls that always fail, and attributes that the devices lack.
// CUDA_MOCK_SKIP   names waits that do nothing, as if the caller had left them out.
// CUDA_MOCK_PEER   lets a network card reach device memory. The CPU then can too.
//
// A fault has the name of the driver call that it makes fail, or one of these names:
//   "copies"             A queued copy fails when it runs.
//   "corrupt copies"     A copy flips one bit.
//   "stalled copies"     A copy waits until the fault is removed.
//   "remapped memory"    An address has a new buffer id, as if it had been mapped again.
//   "managed memory"     An allocation is reported as managed memory.
//   "Blackwell"          Devices have compute capability 10 instead of 9.
//   "host pointers"      Devices cannot use host pointers for registered memory.
//   "dmabuf"             Devices do not support dmabuf.
#include "mock.h"
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

enum { DEVICES = 2, DEVICE_BYTES = 1 << 30, PAGE = 4096, COUNTERS = 128, HANDLES = 4096 };
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ECC_UNCORRECTABLE = 214,
    NOT_READY = 600,
    ALREADY_REGISTERED = 712,
};

typedef struct {
    char name[48];
    int64_t count, failures;
} Counter;

typedef enum { ALLOCATED, IMPORTED, PINNED } Kind;

typedef struct Range {
    struct Range *next;
    Kind kind;
    uintptr_t start;
    size_t len;
    char *bytes;
    int device, fd, users;
} Range;

typedef struct Stream Stream;

// One item on a stream: a copy, a pause, or a wait for a position in another stream.
typedef struct Work {
    struct Work *next;
    uintptr_t to, from;
    size_t len;
    // Host memory may be pinned while a copy of it is queued, which then does not count as its user.
    bool uses_to, uses_from;
    int pause_ms;
    Stream *other;
    uint64_t position;
} Work;

struct Stream {
    bool live, pausing;
    int device, error;
    Work *first, *last;
    uint64_t queued, done;
};

typedef struct {
    bool live;
    int device;
    Stream *stream;
    uint64_t position;
} Event;

typedef struct {
    int pid, fd;
    size_t len;
    char padding[48];
} IpcHandle;

typedef struct {
    int order, hints[4];
    unsigned flags;
} CopyAttributes;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Counter *counters;
static pid_t initialised_in;
static bool retained[DEVICES];
static size_t used_bytes[DEVICES];
static Range *ranges, poisoned;
// The first `DEVICES` streams are the devices' legacy default streams.
static Stream streams[HANDLES] = {{.live = true, .device = 0}, {.live = true, .device = 1}};
static Event events[HANDLES];
static __thread int contexts[16], depth, capture_mode;

static void unlock(int *) { pthread_mutex_unlock(&mutex); }
#define LOCK int guard __attribute__((cleanup(unlock), unused)) = pthread_mutex_lock(&mutex)
#define ENTER_OR(error)                                                                            \
    LOCK;                                                                                          \
    REQUIRE(initialised_in == getpid(), "cuInit has not run in this process");                     \
    if (mock_fails(__func__)) return error
#define ENTER ENTER_OR(ECC_UNCORRECTABLE)

__attribute__((constructor)) static void open_counters(void) {
    char path[4096];
    REQUIRE(getenv("CUDA_MOCK_DIR"), "CUDA_MOCK_DIR is not set");
    snprintf(path, sizeof path, "%s/%d", getenv("CUDA_MOCK_DIR"), getpid());
    int fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600);
    REQUIRE(fd >= 0 && ftruncate(fd, COUNTERS * sizeof(Counter)) == 0, path);
    counters = mmap(NULL, COUNTERS * sizeof(Counter), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
}

static Counter *counter(const char *name) {
    Counter *found = counters;
    while (found->name[0] && strcmp(found->name, name)) found++;
    REQUIRE(found < counters + COUNTERS - 1, "too many counters");
    strcpy(found->name, name);
    return found;
}

static bool variable_lists(const char *variable, const char *name) {
    return getenv(variable) && strstr(getenv(variable), name);
}

void mock_count(const char *name, int64_t change) {
    LOCK;
    counter(name)->count += change;
}

bool mock_fails(const char *name) {
    LOCK;
    Counter *calls = counter(name);
    calls->count++;
    return calls->failures > 0 ? calls->failures-- : variable_lists("CUDA_MOCK_FAIL", name);
}

// Devices and contexts

static int current(void) {
    REQUIRE(depth > 0, "no context is current");
    return contexts[depth - 1];
}

int mock_context_depth(void) { return depth + capture_mode; }

int cuGetErrorName(int error, const char **name) {
    *name = error == INVALID_VALUE        ? "CUDA_ERROR_INVALID_VALUE"
            : error == OUT_OF_MEMORY      ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == INVALID_CONTEXT    ? "CUDA_ERROR_INVALID_CONTEXT"
            : error == ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE"
                                          : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuInit(unsigned flags) {
    REQUIRE(flags == 0, "the flags must be 0");
    if (initialised_in && initialised_in != getpid()) return INVALID_CONTEXT;
    initialised_in = getpid();
    ENTER;
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    ENTER;
    *count = DEVICES;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    ENTER;
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER;
    // Each device has a PCI bus of its own, which no real device is likely to have.
    if (attribute == 33 || attribute == 34 || attribute == 50) {
        *value = attribute == 33 ? 0xe0 + device : attribute == 50 ? 0x7e57 : 0;
        return SUCCESS;
    }
    REQUIRE(attribute == 75 || attribute == 91 || attribute == 124, "an unknown attribute");
    if (attribute == 75) *value = mock_fails("Blackwell") ? 10 : 9;
    else *value = !mock_fails(attribute == 91 ? "host pointers" : "dmabuf");
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(bool **context, int device) {
    ENTER;
    REQUIRE(device >= 0 && device < DEVICES, "no such device");
    *(*context = &retained[device]) = true;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(bool *context) {
    ENTER;
    REQUIRE(context >= retained && context < retained + DEVICES && *context, "no such context");
    REQUIRE(depth < 16, "contexts are pushed and not popped");
    contexts[depth++] = context - retained;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(bool **context) {
    ENTER;
    *context = &retained[current()];
    depth--;
    return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int earlier = capture_mode;
    capture_mode = *mode;
    *mode = earlier;
    return SUCCESS;
}

#define REQUIRE_RELAXED_CAPTURE                                                                    \
    REQUIRE(capture_mode == 2, "it would break another thread's capture of a graph")

// Memory

static bool overlaps(const Range *range, uintptr_t address, size_t len) {
    return address < range->start + range->len && range->start < address + len;
}

static Range *find(uintptr_t address, size_t len) {
    Range *range = ranges;
    while (range && !overlaps(range, address, len)) range = range->next;
    return range;
}

static Range *enclosing(uintptr_t address, size_t len) {
    Range *range = find(address, len);
    REQUIRE(!range || (address >= range->start && address + len <= range->start + range->len),
            "the range crosses the edge of an allocation or a registration");
    return range;
}

char *mock_resolve(uintptr_t address, size_t len) {
    LOCK;
    Range *range = enclosing(address, len);
    if (!range || range->kind == PINNED) return (char *)address;
    REQUIRE(range->device == current(), "the memory belongs to another context");
    return range->bytes + (address - range->start);
}

bool mock_is_device(uintptr_t address) {
    LOCK;
    Range *range = find(address, 1);
    return range && range->kind != PINNED;
}

static const char *const GAUGES[] = {"allocations", "imports", "pinnings"};

static uintptr_t add(Range range) {
    range.next = ranges;
    range.device = current();
    *(ranges = malloc(sizeof range)) = range;
    mock_count(GAUGES[range.kind], 1);
    return range.start;
}

// The bytes are in a file that other processes can open. The returned device address is a second
// mapping, which faults on access unless CUDA_MOCK_PEER is set.
static uintptr_t map(Kind kind, int fd, size_t len) {
    int both = PROT_READ | PROT_WRITE, access = getenv("CUDA_MOCK_PEER") ? both : PROT_NONE;
    char *bytes = mmap(NULL, len, both, MAP_SHARED, fd, 0);
    char *start = mmap(NULL, len + PAGE, access, MAP_SHARED, fd, 0);
    REQUIRE(bytes != MAP_FAILED && start != MAP_FAILED, "cannot map");
    return add((Range){.kind = kind, .start = (uintptr_t)start, .len = len, .bytes = bytes, .fd = fd});
}

static int release(Kind kind, uintptr_t start) {
    Range **link = &ranges;
    while (*link && ((*link)->start != start || (*link)->kind != kind)) link = &(*link)->next;
    Range *range = *link;
    REQUIRE(range, "no such range");
    REQUIRE(range->users == 0, "a queued copy still uses the memory");
    REQUIRE(kind == PINNED || range->device == current(), "it belongs to another context");
    if (kind == PINNED) {
        REQUIRE(msync((void *)(start / PAGE * PAGE), 1, MS_ASYNC) == 0, "it has been unmapped");
    } else {
        // The address is never used again, so that a late access faults. With its guard page it
        // merges into its neighbours, and stays within the kernel's limit on mappings.
        int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
        mmap((void *)start, range->len + PAGE, PROT_NONE, flags, -1, 0);
        munmap(range->bytes, range->len);
        close(range->fd);
    }
    used_bytes[range->device] -= kind == ALLOCATED ? range->len : 0;
    mock_count(GAUGES[kind], -1);
    *link = range->next;
    free(range);
    return SUCCESS;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    ENTER;
    *free_bytes = (*total = DEVICE_BYTES) - used_bytes[current()];
    return SUCCESS;
}

int cuMemAlloc_v2(uintptr_t *address, size_t len) {
    ENTER_OR(OUT_OF_MEMORY);
    if (len == 0) return INVALID_VALUE;
    if (len > DEVICE_BYTES - used_bytes[current()]) return OUT_OF_MEMORY;
    int fd = memfd_create("cuda", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && ftruncate(fd, len) == 0, "cannot make a memfd");
    used_bytes[current()] += len;
    *address = map(ALLOCATED, fd, len);
    return SUCCESS;
}

int cuMemFree_v2(uintptr_t address) {
    ENTER;
    return release(ALLOCATED, address);
}

int cuMemHostRegister_v2(uintptr_t start, size_t len, unsigned flags) {
    ENTER_OR(OUT_OF_MEMORY);
    REQUIRE(flags == 1, "only CU_MEMHOSTREGISTER_PORTABLE serves every context");
    if (find(start, len)) return ALREADY_REGISTERED;
    add((Range){.kind = PINNED, .start = start, .len = len});
    return SUCCESS;
}

int cuMemHostUnregister(uintptr_t start) {
    ENTER;
    current();
    return release(PINNED, start);
}

int cuIpcGetMemHandle(IpcHandle *handle, uintptr_t start) {
    ENTER;
    Range *range = find(start, 1);
    REQUIRE(range && range->kind == ALLOCATED && range->start == start, "not an allocation's base");
    REQUIRE(range->device == current(), "it belongs to another context");
    *handle = (IpcHandle){.pid = getpid(), .fd = range->fd, .len = range->len};
    return SUCCESS;
}

int cuIpcOpenMemHandle_v2(uintptr_t *address, IpcHandle handle, unsigned flags) {
    ENTER_OR(INVALID_CONTEXT);
    REQUIRE(flags == 1, "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return INVALID_VALUE;
    *address = map(IMPORTED, fd, handle.len);
    return SUCCESS;
}

int cuIpcCloseMemHandle(uintptr_t address) {
    ENTER;
    return release(IMPORTED, address);
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, uintptr_t address) {
    ENTER;
    Range none = {0}, *range = find(address, 1) ?: &none;
    for (unsigned at = 0; at < count; at++) {
        switch (attributes[at]) {
        case 2: *(unsigned *)answers[at] = range == &none ? 0 : range->kind == PINNED ? 1 : 2; break;
        case 7: *(uint64_t *)answers[at] = range->start + mock_fails("remapped memory"); break;
        case 8: *(unsigned *)answers[at] = mock_fails("managed memory"); break;
        case 9: *(int *)answers[at] = range == &none ? -2 : range->device; break;
        case 11: *(uintptr_t *)answers[at] = range->start; break;
        case 12: *(size_t *)answers[at] = range->len; break;
        default: REQUIRE(false, "an unknown attribute");
        }
    }
    return SUCCESS;
}

int cuPointerSetAttribute(const unsigned *value, int attribute, uintptr_t address) {
    ENTER;
    REQUIRE(attribute == 6 && *value <= 1 && find(address, 1), "only SYNC_MEMOPS can be set");
    return SUCCESS;
}

// The descriptor is not a real dmabuf, so a network card's driver will refuse it.
int cuMemGetHandleForAddressRange(int *fd, uintptr_t start, size_t len, int type, uint64_t flags) {
    ENTER;
    Range *range = find(start, 1);
    REQUIRE(type == 1 && flags == 0 && start % PAGE == 0 && len % PAGE == 0, "bad arguments");
    REQUIRE(range && start + len < range->start + range->len + PAGE, "not within an allocation");
    *fd = dup(range->fd);
    return SUCCESS;
}

// Streams

static Stream *stream_of(Stream *stream) {
    if ((uintptr_t)stream <= 2) return &streams[current()];
    REQUIRE(stream >= streams && stream < streams + HANDLES && stream->live, "no such stream");
    REQUIRE(stream->device == current(), "the stream belongs to another context");
    return stream;
}

static int queue(Stream *stream, Work work) {
    Work **link = stream->first ? &stream->last->next : &stream->first;
    *(*link = stream->last = malloc(sizeof work)) = work;
    stream->queued++;
    return SUCCESS;
}

static char *use(uintptr_t address, size_t len, int change) {
    Range *range = enclosing(address, len);
    if (range) range->users += change;
    return range && range->bytes ? range->bytes + (address - range->start) : (char *)address;
}

static void sleep_unlocked(int ms) {
    pthread_mutex_unlock(&mutex);
    usleep(1000 * ms);
    pthread_mutex_lock(&mutex);
}

static void run_until(Stream *stream, uint64_t position) {
    while (stream->done < position) {
        if (stream->pausing) {
            sleep_unlocked(1);
            continue;
        }
        Work *work = stream->first;
        stream->pausing = true;
        if (work->pause_ms) sleep_unlocked(work->pause_ms);
        while (work->len && mock_fails("stalled copies")) sleep_unlocked(1);
        if (work->other) run_until(work->other, work->position);
        stream->pausing = false;
        if (work->len) {
            char *to = use(work->to, work->len, -work->uses_to);
            char *from = use(work->from, work->len, -work->uses_from);
            if (overlaps(&poisoned, work->to, work->len) || overlaps(&poisoned, work->from, work->len) ||
                mock_fails("copies")) {
                stream->error = ECC_UNCORRECTABLE;
            } else {
                memcpy(to, from, work->len);
                *to ^= mock_fails("corrupt copies");
            }
            mock_count("queued copies", -1);
        }
        stream->first = work->next;
        stream->done++;
        free(work);
    }
}

static int queue_copy(Stream *stream, uintptr_t to, uintptr_t from, size_t len) {
    REQUIRE(len > 0, "an empty copy");
    bool to_device = mock_resolve(to, len) != (char *)to;
    bool from_device = mock_resolve(from, len) != (char *)from;
    REQUIRE(to_device || from_device, "a copy within the host");
    mock_count(!to_device ? "bytes to host" : from_device ? "bytes on device" : "bytes to device", len);
    mock_count("pageable bytes", find(to, len) && find(from, len) ? 0 : len);
    mock_count("queued copies", 1);
    use(to, len, 1);
    use(from, len, 1);
    return queue(stream, (Work){.to = to, .from = from, .len = len, .uses_to = find(to, len),
                                .uses_from = find(from, len)});
}

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t len, Stream *stream) {
    ENTER;
    return queue_copy(stream_of(stream), to, from, len);
}

#ifndef BEFORE_12_8
int cuMemcpyBatchAsync(uintptr_t *to, uintptr_t *from, size_t *lens, size_t count,
                       CopyAttributes *attributes, size_t *firsts, size_t attribute_count,
                       size_t *failed, Stream *stream) {
    *failed = SIZE_MAX;
    ENTER_OR(INVALID_VALUE);
    REQUIRE((uintptr_t)stream > 1, "a batch must not be on the legacy stream");
    REQUIRE(attribute_count == 1 && count >= 1 && firsts[0] == 0, "each copy needs attributes");
    REQUIRE(attributes->order == 1 && attributes->flags == 0, "sources must be read in stream order");
    // CUDA does not order the copies of a batch, so the mock runs them in reverse.
    while (count--) queue_copy(stream_of(stream), to[count], from[count], lens[count]);
    return SUCCESS;
}
#endif

int cuStreamCreate(Stream **created, unsigned flags) {
    ENTER_OR(OUT_OF_MEMORY);
    REQUIRE(flags == 1, "a stream that is not CU_STREAM_NON_BLOCKING waits for the default stream");
    Stream *stream = streams;
    while (stream->live) REQUIRE(++stream < streams + HANDLES, "streams are leaking");
    *(*created = stream) = (Stream){.live = true, .device = current()};
    return SUCCESS;
}

int cuStreamSynchronize(Stream *handle) {
    ENTER;
    Stream *stream = stream_of(handle);
    REQUIRE_RELAXED_CAPTURE;
    if (variable_lists("CUDA_MOCK_SKIP", __func__)) return SUCCESS;
    int64_t queued = counter("queued copies")->count;
    mock_count("overlapped waits", queued > (int64_t)(stream->queued - stream->done));
    run_until(stream, stream->queued);
    int error = stream->error;
    stream->error = SUCCESS;
    return error;
}

// Events

static Event *event_of(Event *event) {
    REQUIRE(event >= events && event < events + HANDLES && event->live, "no such event");
    return event;
}

int cuEventCreate(Event **created, unsigned flags) {
    ENTER_OR(OUT_OF_MEMORY);
    REQUIRE(flags < 4, "unknown flags");
    Event *event = events;
    while (event->live) REQUIRE(++event < events + HANDLES, "events are leaking");
    *(*created = event) = (Event){.live = true, .device = current(), .stream = streams};
    mock_count("events", 1);
    return SUCCESS;
}

int cuEventRecord(Event *event, Stream *stream) {
    ENTER;
    REQUIRE(event_of(event)->device == current(), "the event belongs to another context");
    event->stream = stream_of(stream);
    event->position = event->stream->queued;
    return SUCCESS;
}

int cuEventQuery(Event *event) {
    ENTER;
    REQUIRE_RELAXED_CAPTURE;
    return event_of(event)->stream->done >= event->position ? SUCCESS : NOT_READY;
}

int cuEventSynchronize(Event *event) {
    ENTER;
    REQUIRE_RELAXED_CAPTURE;
    if (!variable_lists("CUDA_MOCK_SKIP", __func__)) run_until(event_of(event)->stream, event->position);
    return SUCCESS;
}

int cuEventDestroy_v2(Event *event) {
    ENTER;
    event_of(event)->live = false;
    mock_count("events", -1);
    return SUCCESS;
}

// The tests call these in place of torch. Injected faults and CUDA_MOCK_SKIP do not apply to them.

void mock_pause(int ms, Stream *stream) {
    LOCK;
    queue(stream_of(stream), (Work){.pause_ms = ms});
}

void mock_order(Stream *later, Stream *earlier) {
    LOCK;
    queue(stream_of(later), (Work){.other = stream_of(earlier), .position = stream_of(earlier)->queued});
}

void mock_drain(Stream *stream) {
    LOCK;
    run_until(stream_of(stream), stream_of(stream)->queued);
}

// Copies that touch the range fail, once their stream is waited on.
void mock_poison(uintptr_t start, size_t len) {
    LOCK;
    poisoned = (Range){.start = start, .len = len};
}
