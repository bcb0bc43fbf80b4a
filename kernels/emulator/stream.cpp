// Streams, graphs, the module and launches.

#include <elf.h>

#include <cstring>
#include <memory>
#include <set>
#include <vector>

#include "emulator.h"
#include "warps.h"

using Graph = std::vector<Work>;

struct Stream {
    Graph queued;
    std::unique_ptr<Graph> recording;
};

namespace {

std::set<Stream*> streams;
std::set<Graph*> graphs;
std::map<std::shared_ptr<Graph>*, bool> instances;
// Kernels keep their shared memory in statics, so one runs at a time.
std::mutex running;
long launches;

// What the compiler recorded about a kernel, in the cubin's section .nv.info.NAME. Each record is
// a format, an attribute and 16 bits: a value, or in format 4 the length of what follows.
bool read_record(const char* cubin, const std::string& name, int attribute, unsigned* value) {
    const auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
    const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
    const char* names = cubin + sections[header->e_shstrndx].sh_offset;
    for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; section++) {
        if (".nv.info." + name != names + section->sh_name) continue;
        for (size_t at = 0; at < section->sh_size;) {
            const char* record = cubin + section->sh_offset + at;
            const unsigned size = *reinterpret_cast<const uint16_t*>(record + 2);
            const bool is_long = record[0] == 4;
            if (record[1] == attribute)
                return *value = is_long ? *reinterpret_cast<const unsigned*>(record + 4) : size,
                       true;
            at += 4 + (is_long ? size : 0);
        }
    }
    return false;
}

}  // namespace

int emulator_enqueue(Stream* stream, Work work) {
    const std::lock_guard guard(lock);
    REQUIRE(streams.contains(stream), INVALID_HANDLE);
    (stream->recording ? *stream->recording : stream->queued).push_back(std::move(work));
    return SUCCESS;
}

bool emulator_is_capturing() {
    const std::lock_guard guard(lock);
    for (const Stream* stream : streams)
        if (stream->recording) return true;
    return false;
}

API cuStreamCreate(Stream** stream, unsigned flags) {
    ENTER;
    REQUIRE(flags <= 1, INVALID_VALUE);
    return streams.insert(*stream = new Stream), SUCCESS;
}

API cuStreamSynchronize(Stream* stream) {
    const std::lock_guard turn(running);
    Graph queued;
    {
        ENTER;
        REQUIRE(streams.contains(stream), INVALID_HANDLE);
        REQUIRE(!stream->recording, STREAM_CAPTURE_UNSUPPORTED);
        queued.swap(stream->queued);
    }
    for (const Work& work : queued)
        if (!fault) work();
    return fault;
}

API cuStreamDestroy_v2(Stream* stream) {
    if (const int error = cuStreamSynchronize(stream)) return error;
    ENTER;
    streams.erase(stream);
    delete stream;
    return SUCCESS;
}

API cuStreamBeginCapture_v2(Stream* stream, int mode) {
    ENTER;
    REQUIRE(streams.contains(stream) && mode >= 0 && mode <= 2, INVALID_VALUE);
    REQUIRE(!stream->recording, ILLEGAL_STATE);
    return stream->recording = std::make_unique<Graph>(), SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    ENTER;
    REQUIRE(streams.contains(stream) && stream->recording, ILLEGAL_STATE);
    return graphs.insert(*graph = stream->recording.release()), SUCCESS;
}

API cuGraphDestroy(Graph* graph) {
    ENTER;
    REQUIRE(graphs.erase(graph), INVALID_VALUE);
    delete graph;
    return SUCCESS;
}

API cuGraphInstantiateWithFlags(std::shared_ptr<Graph>** instance, Graph* graph, uint64_t flags) {
    ENTER;
    REQUIRE(graphs.contains(graph) && !flags, INVALID_VALUE);
    instances[*instance = new std::shared_ptr(std::make_shared<Graph>(*graph))] = false;
    return SUCCESS;
}

API cuGraphExecDestroy(std::shared_ptr<Graph>* instance) {
    ENTER;
    REQUIRE(instances.erase(instance), INVALID_VALUE);
    delete instance;
    return SUCCESS;
}

API cuGraphUpload(std::shared_ptr<Graph>* instance, Stream* stream) {
    ENTER;
    REQUIRE(instances.contains(instance) && streams.contains(stream), INVALID_VALUE);
    return instances[instance] = true, SUCCESS;
}

API cuGraphLaunch(std::shared_ptr<Graph>* instance, Stream* stream) {
    ENTER;
    REQUIRE(instances.contains(instance), INVALID_VALUE);
    // The driver would upload it now, which tests count as a late allocation.
    if (!instances[instance]) cuGraphUpload(instance, stream);
    static std::set<const void*> launched;
    if (launched.insert(instance).second)
        if (const int error = emulator_first_launch()) return error;
    return emulator_enqueue(stream,
                            [graph = *instance, faults = ++launches == settings.fault_launch] {
                                if (faults) fault = ILLEGAL_ADDRESS;
                                for (const Work& work : *graph)
                                    if (!fault) work();
                            });
}

API cuModuleLoadData(const void** module, const Elf64_Ehdr* image) {
    ENTER;
    REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && image->e_machine == EM_CUDA, INVALID_IMAGE);
    REQUIRE(int(image->e_flags >> 8 & 0xff) == 10 * settings.major + settings.minor,
            NO_BINARY_FOR_GPU);
    return *module = image, SUCCESS;
}

API cuModuleUnload(const void*) {
    ENTER;
    return SUCCESS;
}

// The cubin's code never runs here, but it must have the kernel, with arguments of the same size.
API cuModuleGetFunction(Kernel** function, const char* module, const char* name) {
    ENTER;
    enum { MAX_THREADS = 0x05, ARGUMENT_BYTES = 0x19 };
    unsigned bytes;
    REQUIRE(kernels().contains(name), NOT_FOUND);
    *function = &kernels()[name];
    if ((*function)->max_threads) return SUCCESS;
    REQUIRE(read_record(module, name, ARGUMENT_BYTES, &bytes), NOT_FOUND);
    REQUIRE(bytes == (*function)->argument_bytes, INVALID_IMAGE);
    return read_record(module, name, MAX_THREADS, &(*function)->max_threads) ? SUCCESS
                                                                             : INVALID_IMAGE;
}

API cuLaunchKernel(Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned dynamic_bytes, Stream* stream,
                   void** arguments, void** extra) {
    ENTER;
    REQUIRE(x >= 1 && x < 1u << 31 && y >= 1 && y < 1u << 16, INVALID_VALUE);
    REQUIRE(threads >= 1 && threads <= kernel->max_threads, INVALID_VALUE);
    REQUIRE(z == 1 && threads_y == 1 && threads_z == 1 && !dynamic_bytes && !extra, NOT_SUPPORTED);
    const Work inject = kernel == &kernels().at("embed") ? fault_injector(arguments) : [] {};
    return emulator_enqueue(stream, [=, body = kernel->bind(arguments)] {
        inject();
        if (!fault) warps::run({x, y}, threads, body);
    });
}
