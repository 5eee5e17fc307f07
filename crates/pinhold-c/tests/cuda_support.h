/* What the programs on CUDA's driver share. They run on a real driver and on the simulated one. */
#ifndef CUDA_SUPPORT_H
#define CUDA_SUPPORT_H

#define _GNU_SOURCE
#include <cuda.h>

#include "support.h"

#define PAGE ((size_t)getpagesize())
#define ADDRESS(pointer) ((CUdeviceptr)(uintptr_t)(pointer))

static inline void check_answer(CUresult got, CUresult wanted, const char *call, int line) {
    if (got != wanted) fprintf(stderr, "line %d: %s gave %d, not %d\n", line, call, got, wanted);
    if (got != wanted) _exit(1);
}

#define ANSWERS(call, wanted) check_answer(call, wanted, #call, __LINE__)
#define CU(call) check_answer(call, CUDA_SUCCESS, #call, __LINE__)

/* Makes the first GPU's primary context current. */
static inline void start_cuda(void) {
    CUcontext context;
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context, 0));
    CU(cuCtxPushCurrent(context));
}

/* Says so if the GPU lacks the attribute, since the caller then leaves something out. */
static inline int has_attribute(CUdevice_attribute attribute, const char *name) {
    int value = 0;
    cuDeviceGetAttribute(&value, attribute, 0);
    if (!value) printf("SKIPPED what needs %s, which this GPU lacks\n", name);
    return value;
}

#define HAS(name) has_attribute(CU_DEVICE_ATTRIBUTE_##name##_SUPPORTED, #name)

static inline CUdeviceptr on_device(size_t len) {
    CUdeviceptr start;
    CU(cuMemAlloc(&start, len));
    return start;
}

/* An attribute of up to eight bytes, which is 0 for an address that the driver does not know. */
static inline uint64_t attribute_of(CUpointer_attribute name, CUdeviceptr address) {
    uint64_t value = 0;
    CU(cuPointerGetAttributes(1, &name, (void *[]){&value}, address));
    return value;
}

#define ATTRIBUTE(name, address) attribute_of(CU_POINTER_ATTRIBUTE_##name, address)

static inline int is_pinned(const void *start) {
    return ATTRIBUTE(MEMORY_TYPE, ADDRESS(start)) == CU_MEMORYTYPE_HOST;
}

/* Stores bytes that no earlier call has stored. */
static inline void fill(void *start, size_t len) {
    static uint64_t state = 1;
    for (size_t i = 0; i < len; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        ((char *)start)[i] = (char)(state >> 56);
    }
}

static inline int device_has(CUdeviceptr device, const void *bytes, size_t len) {
    char *arrived = map(NULL, len, PRIVATE);
    CU(cuMemcpyDtoH(arrived, device, len));
    int is_same = !memcmp(arrived, bytes, len);
    munmap(arrived, len);
    return is_same;
}

/* Whether the GPU gets every one of these bytes, on a stream of its own. */
static inline int arrives(const void *start, size_t len) {
    CUstream stream;
    CUdeviceptr device = on_device(len);
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CU(cuMemcpyHtoDAsync(device, start, len, stream));
    CU(cuStreamSynchronize(stream));
    int is_same = device_has(device, start, len);
    CU(cuMemFree(device));
    return is_same;
}

static const CUmemAllocationProp ON_FIRST_GPU = {
    .type = CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};

static inline size_t granule(void) {
    size_t len;
    CU(cuMemGetAllocationGranularity(&len, &ON_FIRST_GPU, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return len;
}

/* Maps new memory at a reserved address, as torch's expandable segments do. */
static inline void map_segment(CUdeviceptr start) {
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = ON_FIRST_GPU;
    int is_reachable = 0;
    cuDeviceGetAttribute(&is_reachable, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 0);
    properties.allocFlags.gpuDirectRDMACapable = (unsigned char)is_reachable;
    CUmemAccessDesc rights = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CU(cuMemCreate(&handle, granule(), &properties, 0));
    CU(cuMemMap(start, granule(), 0, handle, 0));
    CU(cuMemSetAccess(start, granule(), &rights, 1));
    CU(cuMemRelease(handle));
}

#endif
