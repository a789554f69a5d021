// Packs. Checksums would turn nearly every input away, so each is also read as an index, a zero
// byte and a cubin, and sealed: in format 2 if the index has "program_bytes". In that index, $
// stands for the cubin's description, and the program is the last so many of the cubin's bytes.
#include <endian.h>
#include <inttypes.h>
#include <xxhash.h>
#include <zstd.h>

#include "runtime/engine/plan.h"
#include "runtime/pack/select.h"
#include "tests/fuzz/fuzz.h"

// A kernel that has been read can be planned with, and written again.
static void plan_with(const fg_kernel *kernel, int32_t pass) {
    const fg_module module = {.kernel = *kernel};
    fg_plan plan = {.module = &module,
                    .device = {.processors = 132, .l2_bytes = 50 << 20},
                    .memo = fg_memo_create(kernel->program)};
    const fg_problem problem = fuzz_problem(pass);
    REQUIRE(fg_request_from(&problem, &plan.request) == FG_OK);
    const fg_args args = {
        .size = sizeof args, .batch = 3, .heads = 8, .heads_kv = 2, .len_q = 77, .len_k = 5000};
    uint64_t bytes;
    const fg_status sized = fg_workspace_size(&plan, &args, &bytes);
    REQUIRE(sized == FG_OK || sized == FG_ERROR_UNSUPPORTED);
    free(plan.memo);
    fg_pack_miss miss;
    void *written;
    size_t size;
    fg_pack again;
    REQUIRE(fg_pack_write(&(fg_pack_entry){.kernel = kernel}, 1, &written, &size) == FG_OK);
    REQUIRE(fg_pack_open(written, size, &again) == FG_OK);
    REQUIRE(fg_pack_select(&again, &plan.request, &miss) <= 0);
    fg_kernel read;
    REQUIRE(fg_pack_read(&again, 0, &read) == FG_OK);
    REQUIRE(strcmp(read.program->text, kernel->program->text) == 0);
    fg_kernel_release(&read);
    fg_pack_close(&again);
    free(written);
}

static void use(const void *bytes, size_t size) {
    fg_pack pack;
    if (fg_pack_open(bytes, size, &pack) != FG_OK) return;
    fg_request request;
    fg_pack_miss miss;
    const fg_problem problem = fuzz_problem(FG_PASS_FORWARD);
    REQUIRE(fg_request_from(&problem, &request) == FG_OK);
    REQUIRE(fg_pack_select(&pack, &request, &miss) < (long)pack.count);
    for (size_t i = 0; i < pack.count; i++) {
        fg_kernel kernel;
        if (fg_pack_read(&pack, i, &kernel) != FG_OK) continue;
        plan_with(&kernel, (int32_t)(size % FG_PASSES));
        fg_kernel_release(&kernel);
    }
    fg_pack_close(&pack);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    use(data, size);

    const char *index = fuzz_text(data, size);
    const size_t skipped = strlen(index) + (strlen(index) < size), bytes = size - skipped;
    const char *program = strstr(index, "\"program_bytes\":");
    const size_t program_bytes = program ? strtoul(strchr(program, ':') + 1, NULL, 10) : 0;
    char *stored = malloc(ZSTD_compressBound(bytes)), *file;
    const size_t stored_bytes =
        ZSTD_compress(stored, ZSTD_compressBound(bytes), data + skipped, bytes, 1);
    struct {
        char magic[8];
        uint32_t version, index_bytes;
        uint64_t file_bytes, index_checksum;
    } header = {.magic = "FGPACK\r\n", .version = htole32(program ? 2 : 1)};
    size_t file_bytes;
    FILE *to = open_memstream(&file, &file_bytes);
    fwrite(&header, sizeof header, 1, to);
    for (const char *at = index; *at; at++) {
        if (*at != '$') {
            fputc(*at, to);
            continue;
        }
        fprintf(to, "\"stored_bytes\":%zu,\"bytes\":%zu,\"checksum\":\"%016" PRIx64 "\"",
                stored_bytes, bytes - program_bytes, (uint64_t)XXH3_64bits(stored, stored_bytes));
    }
    fwrite(stored, 1, stored_bytes, to);
    fclose(to);
    const size_t index_bytes = file_bytes - sizeof header - stored_bytes;
    header.index_bytes = htole32((uint32_t)index_bytes);
    header.file_bytes = htole64(file_bytes);
    header.index_checksum = htole64(XXH3_64bits(file + sizeof header, index_bytes));
    memcpy(file, &header, sizeof header);
    use(file, file_bytes);
    free(stored);
    free(file);
    return 0;
}
