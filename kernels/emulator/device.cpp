// Settings, devices and the context.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <vector>

#include "emulator.h"
#include "warps.h"

Settings settings;
std::recursive_mutex lock;
std::atomic<int> fault;

namespace {

struct Device {
    std::string name;
    uint64_t memory;
    std::vector<std::string> nodes;
};

std::string device_name;
std::vector<std::string> device_nodes;
int settings_file = -1, retained;
thread_local bool bound;
std::map<std::string, long> calls;

std::string read_settings_file() {
    Dl_info self;
    dladdr(&settings, &self);
    std::string path = self.dli_fname, text;
    path.replace(path.rfind('/') + 1, std::string::npos, "emulator.conf");
    settings_file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (settings_file < 0 && errno != ENOENT) warps::fail("cannot open emulator.conf");
    char piece[4096];
    for (ssize_t got; (got = read(settings_file, piece, sizeof piece)) > 0;)
        text.append(piece, got);
    return text;
}

// The driver opens no node that it cannot look at first.
int open_node(const std::string& node) {
    struct stat about;
    return stat(node.c_str(), &about) < 0 ? -1 : open(node.c_str(), O_RDWR | O_CLOEXEC);
}

// Returns the devices whose nodes all open. They stay open, as the driver's do.
std::vector<Device> read_settings() {
    std::istringstream lines(read_settings_file());
    std::vector<Device> devices;
    bool listed = false;
    for (std::string line, key; getline(lines, line);) {
        std::istringstream words(line);
        if (!(words >> key) || key[0] == '#') continue;
        if (key == "device") {
            Device device;
            if (!(words >> device.name >> device.memory) || device.name.size() != 40)
                warps::fail("a device in emulator.conf needs GPU-UUID or MIG-UUID, and its bytes");
            bool reachable = listed = true;
            for (std::string node; words >> node; device.nodes.push_back(node))
                reachable &= open_node(node) >= 0;
            if (reachable) devices.push_back(device);
            continue;
        }
        if (key == "contexts") words >> settings.contexts;
        else if (key == "vmm") words >> settings.vmm;
        else if (key == "capability") words >> settings.major >> settings.minor;
        else if (key == "fault_token") words >> settings.fault_token;
        else if (key == "fault_launch") words >> settings.fault_launch;
        else if (key == "hang_token") words >> settings.hang_token;
        else if (key == "reopen") words >> settings.reopen;
        else if (key == "system_call") words >> settings.system_call;
        else words.setstate(std::ios::failbit);
        if (!words) warps::fail(("a bad line in emulator.conf: " + line).c_str());
    }
    if (!listed) devices.push_back({"GPU-00000000-0000-0000-0000-000000000001", 80ull << 30});
    return devices;
}

// A context is a lock on one byte of the settings file, which ends with its process.
bool take_context() {
    for (long slot = 0; slot < settings.contexts; slot++) {
        const auto ask = [&](int command, short kind) {
            struct flock range = {.l_type = kind, .l_start = slot, .l_len = 1};
            if (fcntl(settings_file, command, &range) < 0) warps::fail("cannot lock emulator.conf");
            return range.l_type;
        };
        // Looking first keeps this process from seeming, to another, to hold a slot that it wants.
        if (ask(F_OFD_GETLK, F_WRLCK) != F_UNLCK) continue;
        ask(F_OFD_SETLK, F_RDLCK);
        if (ask(F_OFD_GETLK, F_WRLCK) == F_UNLCK) return true;
        ask(F_OFD_SETLK, F_UNLCK);
    }
    return settings.contexts < 0;
}

}  // namespace

#define ENTER_DEVICE(device)                        \
    const std::lock_guard guard(lock);              \
    REQUIRE(!device_name.empty(), NOT_INITIALIZED); \
    REQUIRE(device == 0, INVALID_DEVICE)

int emulator_enter(const char* function) {
    const std::lock_guard guard(lock);
    calls[function]++;
    REQUIRE(retained > 0 && bound, INVALID_CONTEXT);
    return fault;
}

int emulator_first_launch() {
    REQUIRE(settings.system_call < 0 || syscall(settings.system_call) >= 0, OPERATING_SYSTEM);
    if (!settings.reopen) return SUCCESS;
    for (const std::string& node : device_nodes)
        REQUIRE(close(open_node(node)) == 0, OPERATING_SYSTEM);
    return SUCCESS;
}

// For tests: the calls made in the context since this was last asked, as "NAME COUNT" lines.
extern "C" EXPORTED const char* emulator_take_calls() {
    const std::lock_guard guard(lock);
    static std::string text;
    text.clear();
    for (const auto& [name, count] : calls) text += name + " " + std::to_string(count) + "\n";
    calls.clear();
    return text.c_str();
}

API cuInit(unsigned flags) {
    const std::lock_guard guard(lock);
    REQUIRE(flags == 0, INVALID_VALUE);
    static const std::vector<Device> devices = read_settings();
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    const std::string list = visible ? visible : "0", wanted = list.substr(0, list.find(','));
    for (size_t index = 0; index < devices.size(); index++) {
        if (wanted != devices[index].name && wanted != std::to_string(index)) continue;
        device_name = devices[index].name, settings.memory = devices[index].memory;
        device_nodes = devices[index].nodes;
        return SUCCESS;
    }
    return NO_DEVICE;
}

API cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }

API cuGetErrorName(int error, const char** name) {
#define NAME(known, code) \
    if (error == code) return *name = "CUDA_ERROR_" #known, SUCCESS;
    EACH_ERROR(NAME)
    return *name = nullptr, INVALID_VALUE;
}

API cuDeviceGet(int* device, int ordinal) {
    ENTER_DEVICE(ordinal);
    return *device = 0, SUCCESS;
}

API cuDeviceGetName(char* name, int bytes, int device) {
    ENTER_DEVICE(device);
    return snprintf(name, bytes, "Emulated GPU"), SUCCESS;
}

API cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
    ENTER_DEVICE(device);
    std::string digits = device_name.substr(4);
    std::erase(digits, '-');
    for (int at = 0; at < 16; at++) uuid[at] = std::stoi(digits.substr(2 * at, 2), nullptr, 16);
    return SUCCESS;
}

API cuDeviceGetAttribute(int* value, int attribute, int device) {
    ENTER_DEVICE(device);
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
    REQUIRE(attribute == MULTIPROCESSORS || attribute == MAJOR || attribute == MINOR,
            NOT_SUPPORTED);
    *value = attribute == MAJOR ? settings.major : attribute == MINOR ? settings.minor : 2;
    return SUCCESS;
}

API cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags) {
    ENTER_DEVICE(device);
    return flags <= 4 && flags != 3 ? SUCCESS : INVALID_VALUE;
}

API cuDevicePrimaryCtxRetain(void** context, int device) {
    ENTER_DEVICE(device);
    REQUIRE(retained > 0 || take_context(), DEVICE_UNAVAILABLE);
    return retained++, *context = &retained, SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER_DEVICE(device);
    REQUIRE(retained > 0, INVALID_CONTEXT);
    struct flock all = {.l_type = F_UNLCK};
    if (--retained == 0 && settings.contexts >= 0) fcntl(settings_file, F_OFD_SETLK, &all);
    return SUCCESS;
}

API cuCtxSetCurrent(void* context) {
    REQUIRE(!context || context == &retained, INVALID_CONTEXT);
    return bound = context, SUCCESS;
}
