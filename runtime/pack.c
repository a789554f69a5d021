#include "runtime/pack.h"

#include <elf.h>
#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#include <zstd.h>

enum { VERSION = 1, COMPRESSION_LEVEL = 6, LARGEST_CUBIN = 64 << 20, CHECKSUM_BYTES = 17 };

static const char MAGIC[8] = {'F', 'G', 'P', 'A', 'C', 'K', '\r', '\n'};

typedef struct header {
    char magic[8];
    uint32_t version;
    uint32_t index_bytes;
    uint64_t file_bytes;
    uint64_t index_checksum;
} header;

static void spell_checksum(const void *bytes, size_t size, char text[CHECKSUM_BYTES]) {
    snprintf(text, CHECKSUM_BYTES, "%016" PRIx64, (uint64_t)XXH3_64bits(bytes, size));
}

static bool fits(uint64_t offset, uint64_t bytes, uint64_t size) {
    return offset <= size && bytes <= size - offset;
}

fg_status fg_pack_open(const void *bytes, size_t size, fg_pack *pack) {
    *pack = (fg_pack){0};
    header h;
    if (size < sizeof h || memcmp(bytes, MAGIC, sizeof MAGIC) != 0) {
        return FG_FAIL(FG_ERROR_CORRUPT, "it is not a flashgen pack");
    }
    memcpy(&h, bytes, sizeof h);
    if (le32toh(h.version) != VERSION) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED,
                       "the pack has format %u, and flashgen " FG_VERSION " reads format %d",
                       le32toh(h.version), VERSION);
    }
    if (le64toh(h.file_bytes) != size) {
        return FG_FAIL(FG_ERROR_CORRUPT, "the pack has %zu bytes, and its header says %" PRIu64,
                       size, (uint64_t)le64toh(h.file_bytes));
    }
    const char *index = (const char *)bytes + sizeof h;
    const size_t index_bytes = le32toh(h.index_bytes);
    if (!fits(sizeof h, index_bytes, size) ||
        XXH3_64bits(index, index_bytes) != le64toh(h.index_checksum)) {
        return FG_FAIL(FG_ERROR_CORRUPT, "the pack's index is damaged");
    }
    pack->index = json_loadb(index, index_bytes, 0, NULL);
    pack->count = json_array_size(json_object_get(pack->index, "kernels"));
    if (pack->count == 0) {
        fg_pack_close(pack);
        return FG_FAIL(FG_ERROR_CORRUPT, "the pack's index lists no kernels");
    }
    pack->cubins = (const unsigned char *)index + index_bytes;
    pack->cubins_bytes = size - sizeof h - index_bytes;
    return FG_OK;
}

void fg_pack_close(fg_pack *pack) {
    json_decref(pack->index);
    pack->index = NULL;
}

// The driver takes no length, so nothing that it will follow may point outside the image.
static bool is_whole_elf(const unsigned char *image, size_t size) {
    Elf64_Ehdr h;
    if (size < sizeof h || memcmp(image, ELFMAG, SELFMAG) != 0) return false;
    memcpy(&h, image, sizeof h);
    if (!fits(h.e_phoff, (uint64_t)h.e_phnum * h.e_phentsize, size) ||
        !fits(h.e_shoff, h.e_shnum * sizeof(Elf64_Shdr), size)) {
        return false;
    }
    for (size_t i = 0; i < h.e_shnum; i++) {
        Elf64_Shdr section;
        memcpy(&section, image + h.e_shoff + i * sizeof section, sizeof section);
        if (section.sh_type != SHT_NOBITS && !fits(section.sh_offset, section.sh_size, size)) {
            return false;
        }
    }
    return true;
}

fg_status fg_pack_read(const fg_pack *pack, size_t i, fg_kernel *kernel) {
    json_t *entry = json_array_get(json_object_get(pack->index, "kernels"), i);
    FG_TRY(fg_kernel_from_json(entry, kernel));
    json_int_t offset, stored, bytes;
    const char *checksum;
    char found[CHECKSUM_BYTES] = "";
    bool whole =
        json_unpack(entry, "{s:{s:I s:I s:I s:s}}", "cubin", "offset", &offset, "stored_bytes",
                    &stored, "bytes", &bytes, "checksum", &checksum) == 0 &&
        fits((uint64_t)offset, (uint64_t)stored, pack->cubins_bytes) && bytes > 0 &&
        bytes <= LARGEST_CUBIN;
    if (whole) spell_checksum(pack->cubins + offset, (size_t)stored, found);
    if (whole && strcmp(found, checksum) == 0) {
        kernel->cubin_bytes = (size_t)bytes;
        kernel->cubin = malloc(kernel->cubin_bytes);
        if (!kernel->cubin) return FG_OUT_OF_MEMORY();
        if (ZSTD_decompress(kernel->cubin, kernel->cubin_bytes, pack->cubins + offset,
                            (size_t)stored) == kernel->cubin_bytes &&
            is_whole_elf(kernel->cubin, kernel->cubin_bytes)) {
            return FG_OK;
        }
        fg_kernel_release(kernel);
    }
    return FG_FAIL(FG_ERROR_CORRUPT, "the pack's cubin of %s is damaged", kernel->spec);
}

// Compresses the cubins into `to` and returns the index's text, or NULL if memory runs out.
static char *store_cubins(const fg_kernel *kernels, size_t count, unsigned char *to, size_t room,
                          size_t *used) {
    json_t *entries = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        const size_t stored = ZSTD_compress(to + *used, room - *used, kernels[i].cubin,
                                            kernels[i].cubin_bytes, COMPRESSION_LEVEL);
        if (ZSTD_isError(stored)) break;
        char checksum[CHECKSUM_BYTES];
        spell_checksum(to + *used, stored, checksum);
        json_t *entry = fg_kernel_to_json(&kernels[i]);
        ok = json_array_append_new(entries, entry) == 0 &&
             json_object_set_new(entry, "cubin",
                                 json_pack("{s:I s:I s:I s:s}", "offset", (json_int_t)*used,
                                           "stored_bytes", (json_int_t)stored, "bytes",
                                           (json_int_t)kernels[i].cubin_bytes, "checksum",
                                           checksum)) == 0;
        *used += stored;
    }
    ok = ok && json_array_size(entries) == count;
    json_t *index = json_pack("{s:o}", "kernels", entries);
    char *text = ok ? json_dumps(index, JSON_COMPACT | JSON_SORT_KEYS) : NULL;
    json_decref(index);
    return text;
}

fg_status fg_pack_write(const fg_kernel *kernels, size_t count, void **bytes, size_t *size) {
    size_t room = 1, used = 0;
    for (size_t i = 0; i < count; i++) room += ZSTD_compressBound(kernels[i].cubin_bytes);
    unsigned char *cubins = malloc(room);
    char *index = cubins ? store_cubins(kernels, count, cubins, room, &used) : NULL;
    const size_t index_bytes = index ? strlen(index) : 0;
    *size = sizeof(header) + index_bytes + used;
    unsigned char *file = index ? malloc(*size) : NULL;
    if (file) {
        header h = {.version = htole32(VERSION),
                    .index_bytes = htole32((uint32_t)index_bytes),
                    .file_bytes = htole64(*size),
                    .index_checksum = htole64(XXH3_64bits(index, index_bytes))};
        memcpy(h.magic, MAGIC, sizeof MAGIC);
        mempcpy(mempcpy(mempcpy(file, &h, sizeof h), index, index_bytes), cubins, used);
    }
    free(index);
    free(cubins);
    *bytes = file;
    return file ? FG_OK : FG_OUT_OF_MEMORY();
}
