// An init that takes fresh memory, fills it, and gives it back.
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(void) {
    size_t bytes = 256 << 20, dirty = 0;
    volatile char *memory = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t page = 0; page < bytes; page += 4096) {
        memory[page] = 'L';
        dirty += memory[page + 1] != 0;
    }
    for (size_t at = 0; at < 1 << 20; at++) memory[at] = 'L';
    munmap((void *)memory, bytes);
    puts(dirty ? "was given dirty memory" : "freed what was fresh");
    pause();
}
