// A driver that prints launches in place of running them, and an NVRTC whose cubins are empty. All
// other functions come from the emulator, which this library links. Its GPU has an H100's L2, and
// $RECORDER_PROCESSORS processors.
#include <elf.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)
#include <cuda.h>
#include <nvrtc.h>
#pragma GCC visibility pop

enum { ARGUMENT_BYTES = 2560 }; // of format 1

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

static const struct {
    Elf64_Ehdr header;
    Elf64_Shdr section;
} EMPTY = {.header = {.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64},
                      .e_shoff = sizeof(Elf64_Ehdr),
                      .e_shentsize = sizeof(Elf64_Shdr),
                      .e_shnum = 1}};

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) {
    *size = sizeof EMPTY;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *cubin) {
    memcpy(cubin, &EMPTY, sizeof EMPTY);
    return NVRTC_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    const char *processors = getenv("RECORDER_PROCESSORS");
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 << 20; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = processors ? (int)strtol(processors, NULL, 10) : 132;
        break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *a, void **b,
                           unsigned c, CUlibraryOption *d, void **e, unsigned f) {
    *library = (CUlibrary)image;
    return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library) { return CUDA_SUCCESS; }

// A kernel is its name, which lives as long as its module.
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    *kernel = (CUkernel)name;
    return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *extents, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    *map = (CUtensorMap){{(uintptr_t)address, type | rank << 8 | interleave << 12 | swizzle << 16 |
                                                  promotion << 20 | fill << 24}};
    for (cuuint32_t axis = 0; axis < rank; axis++) {
        map->opaque[2 + axis] = extents[axis];
        map->opaque[7 + axis] = box[axis] | (uint64_t)steps[axis] << 32;
        if (axis) map->opaque[11 + axis] = strides[axis - 1];
    }
    return CUDA_SUCCESS;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
    map->opaque[0] = (uintptr_t)address;
    return CUDA_SUCCESS;
}

// The argument appears as offset:word, for its words that are not zero.
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments,
                          void **extra) {
    printf("    %s %ux%ux%u %ux%ux%u %u", (const char *)function, c->gridDimX, c->gridDimY,
           c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes);
    for (unsigned i = 0; i < c->numAttrs; i++) {
        printf(" attribute%d=%d", c->attrs[i].id,
               c->attrs[i].value.programmaticStreamSerializationAllowed);
    }
    printf(" |");
    for (size_t at = 0; at < ARGUMENT_BYTES; at += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (const char *)arguments[0] + at, sizeof word);
        if (word) printf(" %zu:%" PRIx32, at, word);
    }
    printf("\n");
    return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
