/* Preloaded, this answers for NVIDIA's kernel driver well enough to carry the real libcuda through
   unified memory's set-up and the opening of /dev/nvidia0. Plain files are the nodes. Each call goes
   to the kernel first, so the sandbox judges it, and is then printed. VERSION is libcuda's. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { CONTROL = 0x2a, ALLOCATE = 0x2b, LIST_CARDS = 0xc8 };
enum { BUILD_VERSION = 0x101, ATTACHED_IDS = 0x201, PROBED_IDS = 0x214, ATTACH = 0x215 };
enum { GPU_ID = 0x100 };

struct card { uint32_t valid, domain, bus, device, id; };
struct allocation { uint32_t root, parent, made; };
struct control { uint32_t client, object, command, flags; void *values; uint32_t bytes; };
struct versions { uint32_t bytes; char *texts[3]; };

#define SAY(...) do { char line[99]; write(1, line, snprintf(line, sizeof line, __VA_ARGS__)); } while (0)

static dev_t number_of(const char *path) {
    if (!strcmp(path, "/dev/nvidiactl")) return makedev(195, 255);
    if (!strcmp(path, "/dev/nvidia0")) return makedev(195, 0);
    return strcmp(path, "/dev/nvidia-uvm") ? 0 : makedev(510, 0);
}

int __xstat(int version, const char *path, struct stat *about) {
    if (syscall(SYS_stat, path, about) < 0) return -1;
    if (number_of(path)) about->st_mode = S_IFCHR | 0666, about->st_rdev = number_of(path);
    return 0;
}

int open64(const char *path, int flags, ...) {
    int opened = syscall(SYS_openat, AT_FDCWD, path, flags, 0666);
    if (opened >= 0 && number_of(path) && !(flags & O_PATH)) SAY("open %s\n", path);
    return opened;
}
int open(const char *path, int flags, ...) __attribute__((alias("open64")));

/* If set, this is called just before the library opens the GPU's node. */
void (*on_attach)(void);

static void answer(struct control *control) {
    SAY("control %x\n", control->command);
    if (control->command == BUILD_VERSION) {
        struct versions *versions = control->values;
        versions->bytes = 64;
        for (int at = 0; at < 3; at++)
            if (versions->texts[at]) strcpy(versions->texts[at], VERSION);
    } else if (control->command == ATTACHED_IDS || control->command == PROBED_IDS) {
        *(uint32_t *)memset(control->values, 0xff, control->bytes) = GPU_ID;
    } else if (control->command == ATTACH && on_attach) {
        on_attach();
    }
}

int ioctl(int node, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int result = syscall(SYS_ioctl, node, request, argument);
    if (result >= 0 || errno != ENOTTY) return result;
    SAY("ioctl %lx\n", request);
    if ((request >> 8 & 0xff) != 'F') return 0;
    struct allocation *allocation = argument;
    switch (request & 0xff) {
    case LIST_CARDS: *(struct card *)argument = (struct card){1, 0, 1, 0x233010de, GPU_ID}; break;
    case ALLOCATE: allocation->made = allocation->made ? allocation->made : 0xc1d00001; break;
    case CONTROL: answer(argument);
    }
    return 0;
}
