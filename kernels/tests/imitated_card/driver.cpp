// libcuda and libnvrtc, as far as we call them, for a card that is imitated on the processor.
//
// It is as unkind as a card may be. Uploads happen only once they are waited for, fresh memory holds NaNs, and each
// allocation ends at a page that faults. Compile it with TOOLS, this folder, and BUILT, a folder for the kernels.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>

enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_READY = 600, ALREADY_PINNED = 712 };
constexpr size_t PAGE = 4096, MEMORY = 8ul << 30;

struct Stream {
    bool is_for_uploads;
    std::deque<std::function<void()>> waiting;
    size_t done = 0;

    void run_to(size_t end) {
        for (; done < end; done++) waiting.front()(), waiting.pop_front();
    }
};

struct Event { Stream* stream; size_t place; bool was_asked; };
using Ranges = std::map<const char*, size_t>;

static std::mutex card;
static Ranges allocated, pinned;
#define LOCKED std::lock_guard guard(card)

static size_t rounded(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static bool holds(const Ranges& ranges, const char* start, size_t bytes) {
    auto after = ranges.upper_bound(start);
    return after != ranges.begin() && start + bytes <= std::prev(after)->first + std::prev(after)->second;
}

static bool meets(const Ranges& ranges, const char* start, size_t bytes) {
    auto after = ranges.lower_bound(start + bytes);
    return after != ranges.begin() && start < std::prev(after)->first + std::prev(after)->second;
}

template <class T> static int give(T* to, T value) { return *to = value, SUCCESS; }

extern "C" {

int cuInit(unsigned) { return SUCCESS; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGet(int* device, int number) { return give(device, number); }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "An imitated card"), SUCCESS; }
int cuDevicePrimaryCtxRetain(long* context, int) { return give(context, 1l); }
int cuCtxSetCurrent(long) { return SUCCESS; }
int cuDeviceGetDefaultMemPool(long* pool, int) { return give(pool, 1l); }
int cuMemPoolSetAttribute(long, int, void*) { return SUCCESS; }
int cuMemPoolTrimTo(long, size_t) { return SUCCESS; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *total = MEMORY, give(free, MEMORY); }

int cuDeviceGetAttribute(int* value, int which, int) {
    // The clock in kHz, the multiprocessors, whether it is integrated, and its capability.
    const std::map<int, int> known = {{13, 1'500'000}, {16, 80}, {18, 0}, {75, 7}, {76, 0}};
    return known.count(which) ? give(value, known.at(which)) : INVALID_VALUE;
}

// A context makes its stream for kernels first.
int cuStreamCreate(Stream** stream, unsigned) {
    static thread_local int made;
    return give(stream, new Stream{made++ % 2 == 1});
}

int cuStreamSynchronize(Stream* stream) { LOCKED; return stream->run_to(stream->done + stream->waiting.size()), SUCCESS; }
int cuStreamDestroy_v2(Stream* stream) { return cuStreamSynchronize(stream); }
int cuEventCreate(Event** event, unsigned) { return give(event, new Event); }
int cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }
int cuEventRecord(Event* event, Stream* stream) { LOCKED; return give(event, {stream, stream->done + stream->waiting.size()}); }
int cuEventSynchronize(Event* event) { LOCKED; return event->stream->run_to(event->place), SUCCESS; }
int cuStreamWaitEvent(Stream*, Event* event, unsigned) { return cuEventSynchronize(event); }
int cuEventQuery(Event* event) { return std::exchange(event->was_asked, true) ? cuEventSynchronize(event) : NOT_READY; }

int cuMemAllocAsync(char** address, size_t bytes, Stream*) {
    LOCKED;
    size_t mapped = rounded(bytes, PAGE);
    char* first = (char*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (first == MAP_FAILED || mprotect(first + mapped, PAGE, PROT_NONE)) return OUT_OF_MEMORY;
    memset(first, 0xff, mapped);
    *address = first + mapped - rounded(bytes, 16);
    allocated[*address] = bytes;
    return SUCCESS;
}

int cuMemFreeAsync(char* address, Stream*) {
    LOCKED;
    munmap(address - (size_t)address % PAGE, rounded(allocated.at(address), PAGE) + PAGE);
    allocated.erase(address);
    return SUCCESS;
}

int cuMemHostRegister_v2(char* start, size_t bytes, unsigned) {
    LOCKED;
    return meets(pinned, start, bytes) ? ALREADY_PINNED : give(&pinned[start], bytes);
}

int cuMemHostUnregister(char* start) { LOCKED; return pinned.erase(start) ? SUCCESS : INVALID_VALUE; }

int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    LOCKED;
    bool is_pinned = holds(pinned, from, bytes);
    if (!holds(allocated, to, bytes) || (bytes && !is_pinned && meets(pinned, from, bytes))) return INVALID_VALUE;
    if (!stream->is_for_uploads) return memcpy(to, from, bytes), SUCCESS;
    stream->waiting.push_back([=, staged = std::string(from, is_pinned ? 0 : bytes)] {
        if (!holds(allocated, to, bytes) || (is_pinned && !holds(pinned, from, bytes))) abort();
        memcpy(to, is_pinned ? from : staged.data(), bytes);
    });
    return SUCCESS;
}

int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream*) {
    LOCKED;
    return holds(allocated, from, bytes) ? (memcpy(to, from, bytes), SUCCESS) : INVALID_VALUE;
}

int cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream*) {
    LOCKED;
    return holds(allocated, to, bytes) && holds(allocated, from, bytes) ? (memcpy(to, from, bytes), SUCCESS) : INVALID_VALUE;
}

int cuMemsetD32Async(unsigned* to, unsigned value, size_t count, Stream*) {
    LOCKED;
    return holds(allocated, (char*)to, 4 * count) ? (std::fill_n(to, count, value), SUCCESS) : INVALID_VALUE;
}

// The "machine code" is a library's path.
int cuModuleLoadData(void** module, const char* path) { return (*module = dlopen(path, RTLD_NOW)) ? SUCCESS : NOT_FOUND; }
int cuModuleUnload(void*) { return SUCCESS; }

int cuModuleGetFunction(void** function, void* module, const char* name) {
    return (*function = dlsym(module, ("launch_" + std::string(name)).c_str())) ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(void (*launch)(const unsigned*, unsigned, void**), unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned, unsigned, unsigned, Stream*, void** arguments, void**) {
    LOCKED;
    if (x >> 31 || y >> 16 || z >> 16 || !threads || threads > 1024) return INVALID_VALUE;
    const unsigned grid[] = {x, y, z};
    return launch(grid, threads, arguments), SUCCESS;
}

int nvrtcVersion(int* major, int* minor) { return *minor = 0, give(major, 13); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, 1); }
int nvrtcGetSupportedArchs(int* capabilities) { return give(capabilities, 70); }

// A program is its files' path, less the extension.
int nvrtcCreateProgram(std::string** program, const char* source) {
    *program = new std::string(BUILT "/" + std::to_string(std::hash<std::string>()(source)));
    if (access((**program + ".cu").c_str(), F_OK)) std::ofstream(**program + ".cu") << source;
    return SUCCESS;
}

int nvrtcCompileProgram(std::string* program) {
    return access((*program + ".so").c_str(), F_OK) ? system(("'" TOOLS "/compile.sh' '" + *program + ".cu'").c_str()) : SUCCESS;
}

int nvrtcGetCUBINSize(std::string* program, size_t* size) { return give(size, program->size() + 4); }
int nvrtcGetCUBIN(std::string* program, char* code) { return strcpy(code, (*program + ".so").c_str()), SUCCESS; }
int nvrtcGetProgramLogSize(std::string*, size_t* size) { return give(size, 0ul); }
int nvrtcGetProgramLog(std::string*, char*) { return SUCCESS; }
int nvrtcDestroyProgram(std::string** program) { return delete *program, SUCCESS; }
}
