/* The speed of copies from pinhold's pinned memory, and of a pool's get and put. A ratio is the
 * median over pairs of short windows. Every byte of each source is checked. */
#include "cuda_support.h"

#include <time.h>

enum { PAIRS = 15, COPIES = 4, GETS = 1000000 };
#define LEN (32 * MIB)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int by_size(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) -
           (*(const double *)one < *(const double *)other);
}

static double median(double figures[PAIRS]) {
    qsort(figures, PAIRS, sizeof *figures, by_size);
    return figures[PAIRS / 2];
}

static double seconds_to_copy(CUdeviceptr to, const void *from, CUstream stream) {
    double began = now();
    for (int i = 0; i < COPIES; i++) CU(cuMemcpyHtoDAsync(to, from, LEN, stream));
    CU(cuStreamSynchronize(stream));
    return now() - began;
}

static void copy_row(const char *source, void *ours) {
    void *theirs;
    CUstream stream;
    CUdeviceptr device = on_device(LEN);
    double ratios[PAIRS], times[PAIRS];
    CU(cuMemHostAlloc(&theirs, LEN, 0));
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    fill(ours, LEN);
    fill(theirs, LEN);
    for (int i = 0; i < PAIRS; i++) {
        ratios[i] = seconds_to_copy(device, theirs, stream);
        times[i] = seconds_to_copy(device, ours, stream);
        ratios[i] /= times[i];
    }
    CHECK(is_pinned(ours) && device_has(device, ours, LEN));
    printf("Copies to the device from %s, against cudaHostAlloc memory: %.2fx\n", source,
           median(ratios));
    printf("  %.1f GB/s; the target is 0.95x\n", COPIES * (double)LEN / median(times) / 1e9);
}

static void pool_row(pinhold_pool *pool) {
    double times[PAIRS];
    for (int i = 0; i < PAIRS; i++) {
        double began = now();
        for (int turn = 0; turn < GETS; turn++) {
            pinhold_buffer buffer;
            OK(pinhold_pool_get(pool, 64 * KIB, &buffer));
            OK(pinhold_buffer_put(&buffer));
        }
        times[i] = now() - began;
    }
    printf("A pool's get and put: %.1f ns\n", median(times) / GETS * 1e9);
}

int main(void) {
    char name[256];
    pinhold_domain *domain;
    pinhold_pool *pool;
    pinhold_arena *arena;
    pinhold_attachment *attachment;
    pinhold_buffer buffer;
    pinhold_block block;
    pinhold_arena_options options = {.struct_size = sizeof options, .size = 2 * LEN};
    start_cuda();
    CU(cuDeviceGetName(name, sizeof name, 0));
    printf("On %s\n", name);
    OK(pinhold_domain_cuda(0, 0, NULL, &domain));
    OK(pinhold_pool_create(domain, NULL, &pool));
    OK(pinhold_pool_get(pool, LEN, &buffer));
    OK(pinhold_arena_open(NULL, &options, &arena));
    OK(pinhold_arena_attach(arena, domain, PINHOLD_LOCAL_WRITE, &attachment));
    OK(pinhold_arena_alloc(arena, LEN, 64, &block));
    copy_row("a pool's buffer", buffer.data);
    copy_row("an arena", block.data);
    pool_row(pool);
    return 0;
}
