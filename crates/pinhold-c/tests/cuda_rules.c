/* The rules of CUDA's driver that pinhold and the simulated driver rely on. No case calls pinhold.
 * One that fails on a real GPU shows where the simulation is wrong. */
#include "cuda_support.h"

#include <dlfcn.h>
#include <sys/resource.h>

enum { FLAGS = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP };

static void no_visible_gpu_is_error_100(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    ANSWERS(cuInit(0), CUDA_ERROR_NO_DEVICE);
}

static void starting_makes_no_context_and_registering_needs_one(void) {
    unsigned flags;
    int is_active;
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxGetState(0, &flags, &is_active));
    CHECK(!is_active);
    ANSWERS(cuMemHostRegister(map(NULL, PAGE, PRIVATE), PAGE, FLAGS), CUDA_ERROR_INVALID_CONTEXT);
}

static void a_forked_child_cannot_use_the_driver(void) {
    start_cuda();
    pid_t child = fork();
    if (child == 0) {
        ANSWERS(cuInit(0), CUDA_ERROR_NOT_INITIALIZED);
        _exit(0);
    }
    CHECK(succeeded(child));
}

static void bytes_are_registered_once_but_a_page_may_be_shared(void) {
    start_cuda();
    char *bytes = map(NULL, 3 * PAGE, PRIVATE);
    CU(cuMemHostRegister(bytes + 100, PAGE, FLAGS));
    ANSWERS(cuMemHostRegister(bytes, 101, FLAGS), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    ANSWERS(cuMemHostRegister(bytes + 200, 1, FLAGS), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    CU(cuMemHostRegister(bytes + 100 + PAGE, PAGE, FLAGS));
    CU(cuMemHostUnregister(bytes + 100));
    ANSWERS(cuMemHostUnregister(bytes + 100), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    fill(bytes, 3 * PAGE);
    CHECK(arrives(bytes + 100 + PAGE, PAGE));
}

static void a_reset_ends_registrations(void) {
    start_cuda();
    char *bytes = map(NULL, MIB, PRIVATE);
    CU(cuMemHostRegister(bytes, MIB, FLAGS));
    CU(cuDevicePrimaryCtxReset(0));
    CUresult answer = cuMemHostUnregister(bytes);
    CHECK(answer == CUDA_ERROR_CONTEXT_IS_DESTROYED ||
          answer == CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    start_cuda();
    ANSWERS(cuMemHostUnregister(bytes), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

static void a_copy_cannot_cross_the_end_of_a_registration(void) {
    start_cuda();
    char *bytes = map(NULL, 2 * MIB, PRIVATE);
    CUdeviceptr device = on_device(2 * MIB);
    CU(cuMemHostRegister(bytes, MIB, FLAGS));
    CHECK(cuMemcpyHtoD(device, bytes, 2 * MIB) != CUDA_SUCCESS);
    CU(cuMemHostRegister(bytes + MIB, MIB, FLAGS));
    CHECK(cuMemcpyHtoD(device, bytes, 2 * MIB) != CUDA_SUCCESS);
}

static void the_driver_says_which_host_memory_is_pinned(void) {
    start_cuda();
    char *registered = map(NULL, MIB, PRIVATE) + 100, *allocated;
    CHECK(ATTRIBUTE(MEMORY_TYPE, ADDRESS(registered)) == 0);
    CU(cuMemHostRegister(registered, 50000, FLAGS));
    CU(cuMemHostAlloc((void **)&allocated, 50000, 0));
    for (int i = 0; i < 2; i++) {
        char *start = i ? registered : allocated;
        CHECK(is_pinned(start + 9000) && !ATTRIBUTE(IS_MANAGED, ADDRESS(start)));
        CHECK(ATTRIBUTE(RANGE_START_ADDR, ADDRESS(start + 9000)) == ADDRESS(start));
        CHECK(ATTRIBUTE(RANGE_SIZE, ADDRESS(start + 9000)) == 50000);
    }
}

static void read_only_memory_needs_its_flag(void) {
    start_cuda();
    char *bytes = map(NULL, MIB, MAP_SHARED | MAP_ANONYMOUS);
    fill(bytes, MIB);
    CHECK(!mprotect(bytes, MIB, PROT_READ));
    if (!HAS(READ_ONLY_HOST_REGISTER)) return;
    CHECK(cuMemHostRegister(bytes, MIB, FLAGS) != CUDA_SUCCESS);
    CU(cuMemHostRegister(bytes, MIB, FLAGS | CU_MEMHOSTREGISTER_READ_ONLY));
    CHECK(arrives(bytes, MIB));
}

static void the_memlock_limit_does_not_apply(void) {
    start_cuda();
    CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}));
    /* Root has no such limit. An ordinary user stays who it is. */
    CHECK(!setuid(65534) || getuid());
    CU(cuMemHostRegister(map(NULL, 16 * MIB, PRIVATE), 16 * MIB, FLAGS));
}

static void a_registration_keeps_the_pages_that_it_began_with(void) {
    int (*hold_pages)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "fake_cuda_hold_pages");
    if (hold_pages && !hold_pages()) return (void)puts("SKIPPED held pages: no io_uring");
    start_cuda();
    char *bytes = map(NULL, MIB, PRIVATE);
    CU(cuMemHostRegister(bytes, MIB, FLAGS));
    fill(map(bytes, MIB, PRIVATE | MAP_FIXED), MIB);
    CHECK(!arrives(bytes, MIB));
}

/* Long copies go first, so that the last one still waits when its source is overwritten. */
static void a_copy_reads_pinned_memory_late_and_other_memory_at_once(void) {
    start_cuda();
    CUstream stream;
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    char *large = map(NULL, 16 * MIB, PRIVATE), *bytes = map(NULL, MIB, PRIVATE);
    char *before = map(NULL, MIB, PRIVATE);
    CUdeviceptr elsewhere = on_device(16 * MIB), device = on_device(MIB);
    CU(cuMemHostRegister(large, 16 * MIB, FLAGS));
    for (int is_registered = 0; is_registered < 2; is_registered++) {
        if (is_registered) CU(cuMemHostRegister(bytes, MIB, FLAGS));
        fill(bytes, MIB);
        memcpy(before, bytes, MIB);
        for (int i = 0; i < 64; i++) CU(cuMemcpyHtoDAsync(elsewhere, large, 16 * MIB, stream));
        CU(cuMemcpyHtoDAsync(device, bytes, MIB, stream));
        memset(bytes, 0, MIB);
        CU(cuStreamSynchronize(stream));
        CHECK(device_has(device, before, MIB) == !is_registered);
    }
}

static void *ask_without_a_context(void *start) {
    return (void *)(uintptr_t)ATTRIBUTE(BUFFER_ID, ADDRESS(start));
}

static void addresses_come_again_and_buffer_ids_do_not(void) {
    start_cuda();
    CUdeviceptr first = on_device(4 * MIB);
    uint64_t id = ATTRIBUTE(BUFFER_ID, first);
    CHECK(id && ATTRIBUTE(BUFFER_ID, first + 3 * MIB) == id);
    CHECK(ATTRIBUTE(MEMORY_TYPE, first) == CU_MEMORYTYPE_DEVICE);
    CU(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, first));
    pthread_t other;
    void *seen_there;
    CHECK(!pthread_create(&other, NULL, ask_without_a_context, (void *)(uintptr_t)first));
    CHECK(!pthread_join(other, &seen_there) && (uintptr_t)seen_there == id);
    CU(cuMemFree(first));
    CHECK(ATTRIBUTE(BUFFER_ID, first) != id);
    CHECK(on_device(4 * MIB) == first && ATTRIBUTE(BUFFER_ID, first) != id);
}

static void each_mapped_segment_has_its_own_range_and_id(void) {
    start_cuda();
    CUdeviceptr whole, start;
    size_t len;
    CU(cuMemAddressReserve(&whole, 2 * granule(), 0, 0, 0));
    CUdeviceptr second = whole + granule();
    map_segment(whole);
    map_segment(second);
    CU(cuMemGetAddressRange(&start, &len, second + 100));
    CHECK(start == second && len == granule());
    uint64_t ids[] = {ATTRIBUTE(BUFFER_ID, whole), ATTRIBUTE(BUFFER_ID, second)};
    CU(cuMemUnmap(second, granule()));
    map_segment(second);
    CHECK(ids[0] != ids[1] && ATTRIBUTE(BUFFER_ID, whole) == ids[0]);
    CHECK(ATTRIBUTE(BUFFER_ID, second) != ids[1]);
}

static void managed_memory_says_so(void) {
    start_cuda();
    CUdeviceptr managed;
    CU(cuMemAllocManaged(&managed, MIB, CU_MEM_ATTACH_GLOBAL));
    CHECK(ATTRIBUTE(IS_MANAGED, managed) && !ATTRIBUTE(IS_MANAGED, on_device(MIB)));
}

static CUresult export(CUdeviceptr start, size_t len) {
    int fd;
    return cuMemGetHandleForAddressRange(&fd, start, len, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
}

static void a_dma_buf_is_of_whole_pages_that_are_mapped(void) {
    start_cuda();
    if (!HAS(DMA_BUF)) return;
    CUdeviceptr large = on_device(4 * MIB), reserved;
    CU(export(large + PAGE, MIB));
    CHECK(export(large + 100, MIB) != CUDA_SUCCESS && export(large, 100) != CUDA_SUCCESS);
    on_device(600);
    CU(export(on_device(600) / PAGE * PAGE, PAGE));
    CU(cuMemAddressReserve(&reserved, 2 * granule(), 0, 0, 0));
    map_segment(reserved);
    CHECK(export(reserved, 2 * granule()) != CUDA_SUCCESS);
    map_segment(reserved + granule());
    CU(export(reserved, 2 * granule()));
}

int main(void) {
    static const struct test_case cases[] = {
        CASE(no_visible_gpu_is_error_100),
        CASE(starting_makes_no_context_and_registering_needs_one),
        CASE(a_forked_child_cannot_use_the_driver),
        CASE(bytes_are_registered_once_but_a_page_may_be_shared),
        CASE(a_reset_ends_registrations),
        CASE(a_copy_cannot_cross_the_end_of_a_registration),
        CASE(the_driver_says_which_host_memory_is_pinned),
        CASE(read_only_memory_needs_its_flag),
        CASE(the_memlock_limit_does_not_apply),
        CASE(a_registration_keeps_the_pages_that_it_began_with),
        CASE(a_copy_reads_pinned_memory_late_and_other_memory_at_once),
        CASE(addresses_come_again_and_buffer_ids_do_not),
        CASE(each_mapped_segment_has_its_own_range_and_id),
        CASE(managed_memory_says_so),
        CASE(a_dma_buf_is_of_whole_pages_that_are_mapped),
    };
    return run_cases(cases, COUNT(cases));
}
