// Imitates drives faster than the machine has.
//
//     cc -O2 -shared -fPIC fast_drives.c -o fast_drives.so
//     FAST_DRIVES=/dev/shm/a=9,/dev/shm/b=9 FAST_DRIVES_EXPERT=FILE LD_PRELOAD=./fast_drives.so deltafin run ...
//
// Each folder, given with its GB/s, serves preads in order of arrival after 80 us of latency. A real drive fills memory
// without the CPU. So if every expert has the bytes of FAST_DRIVES_EXPERT, a read into pages that hold those bytes already
// only waits. Without that variable, every read is copied.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LATENCY_NS 80000
#define PAGE 4096

typedef struct {
    char *folder;
    double bytes_per_ns;
    int64_t busy_until;
} Drive;

static Drive drives[16];
static int count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// The first word of each of the expert's pages.
static uint64_t *samples;
static off_t expert_len;

__attribute__((constructor)) static void configure(void) {
    char *list = strdup(getenv("FAST_DRIVES") ?: ""), *rest;
    for (char *item = strtok_r(list, ",", &rest); item && count < 16; item = strtok_r(NULL, ",", &rest)) {
        char *speed = strrchr(item, '=');
        *speed = 0;
        drives[count++] = (Drive){item, atof(speed + 1), 0};
    }
    int expert = open(getenv("FAST_DRIVES_EXPERT") ?: "", O_RDONLY);
    if (expert < 0) return;
    expert_len = lseek(expert, 0, SEEK_END);
    samples = calloc(expert_len / PAGE + 1, sizeof *samples);
    for (off_t page = 0; page * PAGE < expert_len; page++) syscall(SYS_pread64, expert, &samples[page], 8, page * PAGE);
    close(expert);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// Reads fill whole pages, so one word of each tells. A wrong verdict would fail the expert's checksum.
static int holds_expert(const char *bytes, off_t offset, size_t len) {
    uint64_t differences = offset % PAGE;
    for (size_t at = 0; at < len; at += PAGE) differences |= *(const uint64_t *)(bytes + at) ^ samples[(offset + at) / PAGE];
    return !differences;
}

ssize_t pread64(int fd, void *buffer, size_t len, off64_t offset) {
    char link[32], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    Drive *drive = NULL;
    if (readlink(link, path, sizeof path - 1) > 0)
        for (int i = 0; i < count; i++)
            if (!strncmp(path, drives[i].folder, strlen(drives[i].folder))) drive = &drives[i];
    struct stat file;
    if (!drive || fstat(fd, &file) || offset >= file.st_size) return syscall(SYS_pread64, fd, buffer, len, offset);

    ssize_t got = len < (size_t)(file.st_size - offset) ? (ssize_t)len : file.st_size - offset;
    pthread_mutex_lock(&lock);
    int64_t start = now() + LATENCY_NS > drive->busy_until ? now() + LATENCY_NS : drive->busy_until;
    int64_t end = drive->busy_until = start + got / drive->bytes_per_ns;
    pthread_mutex_unlock(&lock);

    int is_expert = file.st_size == expert_len && strstr(path, "-E");
    if (!is_expert || !holds_expert(buffer, offset, got)) got = syscall(SYS_pread64, fd, buffer, len, offset);
    prctl(PR_SET_TIMERSLACK, 1);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){end / 1000000000, end % 1000000000}, NULL);
    return got;
}
