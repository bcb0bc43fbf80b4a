// The real kernels, compiled for the host.

#include <unistd.h>

#include <kernels.cu>

#include "emulator.h"

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

bool add_kernel(const char* name, void (*body)(const EngineParams&, const OpParams&)) {
    kernels()[name].bind = [body](void** arguments) -> Work {
        const EngineParams engine = *static_cast<EngineParams*>(arguments[0]);
        const OpParams op = *static_cast<OpParams*>(arguments[1]);
        return [=] { body(engine, op); };
    };
    kernels()[name].argument_bytes = sizeof(EngineParams) + sizeof(OpParams);
    return true;
}

Work fault_injector(void** arguments) {
    return [engine = *static_cast<EngineParams*>(arguments[0])] {
        if (!emulator_allows(reinterpret_cast<uint64_t>(engine.input), sizeof(Plan), READ))
            fault = ILLEGAL_ADDRESS;
        for (u32 row = 0; !fault && row < plan_of(engine).rows.count; row++) {
            const long token = plan_of(engine).rows.get(engine, row).token;
            if (token == settings.fault_token) fault = ILLEGAL_ADDRESS;
            while (token == settings.hang_token) pause();
        }
    };
}
