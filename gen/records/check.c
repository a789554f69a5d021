#include "gen/records/check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "gen/nvrtc/compiler.h"
#include "runtime/os/text.h"
#include "runtime/problem/spelling.h"

// A record knows its variant only by a hash. Its tiling is impossible if it suits none of these.
static const char *const STAND_INS[] = {"function score(s, b, h, q, k) return s / 2 end",
                                        "function mask(b, h, q, k) return q >= k end", NULL};

static int installed_nvrtc(void) {
    const fg_compiler *compiler;
    return fg_compiler_get(&compiler) == FG_OK ? compiler->version : 0;
}

static fg_status check_provenance(const fg_record *r, int nvrtc) {
    if (r->pinned) return FG_OK;
    if (r->nvrtc && !nvrtc) return FG_FAIL(FG_ERROR_INVALID, "there is no NVRTC here");
    if (r->nvrtc && r->nvrtc != nvrtc) {
        return FG_FAIL(FG_ERROR_INVALID,
                       "it was measured with another NVRTC, %d.%d, and this is %d.%d; tune again "
                       "with this one, or pin it with that one",
                       r->nvrtc / 1000, r->nvrtc % 1000 / 10, nvrtc / 1000, nvrtc % 1000 / 10);
    }
    if (r->nvrtc && *r->digest) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "it has no nvrtc or no digest, so it needs \"pinned\": true");
}

static fg_status check_digest(const fg_record *record, const char *digest) {
    if (record->pinned || strcasecmp(digest, record->digest) == 0) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "the kernel has changed since it was measured; tune again");
}

static fg_status as_objection(fg_status status) {
    return status == FG_ERROR_UNSUPPORTED ? FG_ERROR_INVALID : status;
}

fg_status fg_record_check(const fg_record *record, const fg_request *request) {
    char digest[FG_DIGEST_BYTES];
    FG_TRY(check_provenance(record, record->pinned ? 0 : installed_nvrtc()));
    FG_TRY(as_objection(fg_tiling_digest(request, record->tiling, digest)));
    return check_digest(record, digest);
}

// With a stand-in for any variant, but under the record's name.
static fg_status request_of(const fg_record *record, fg_request *request) {
    const size_t hash = fg_find_variant_hash(record->spec);
    fg_problem p = fg_problem_named(record->spec);
    p.arch = record->arch, p.variant = hash ? STAND_INS[0] : NULL;
    FG_TRY(as_objection(fg_request_from(&p, request)));
    if (request->variant)
        memcpy(request->spec + fg_find_variant_hash(request->spec), record->spec + hash,
               FG_HASH_DIGITS);
    request->bucket = record->bucket;
    if (strcasecmp(request->spec, record->spec) == 0) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "spec is '%s', which names no kernel; '%s' would",
                   record->spec, request->spec);
}

static fg_status check_key(const fg_record *record, fg_request *request) {
    const char *const keys[] = {"gpu", "arch", "spec"}, *const values[] = {record->gpu,
                                                                           record->arch,
                                                                           record->spec};
    for (size_t i = 0; i < FG_COUNT(keys); i++) {
        const char *odd = fg_find_unprintable(values[i]);
        if (!*values[i]) return FG_FAIL(FG_ERROR_INVALID, "%s is empty", keys[i]);
        if (!odd) continue;
        return FG_FAIL(FG_ERROR_INVALID, "%s has %s", keys[i],
                       fg_name_character(odd, strlen(odd)).text);
    }
    FG_TRY(request_of(record, request));
    const int shortest = fg_bucket_number(0).len_q;
    if (request->cached || record->bucket.len_q >= shortest) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "len_q is %d; without a KV cache, the first class is %d",
                   record->bucket.len_q, shortest);
}

fg_status fg_record_check_key(fg_record *record) {
    fg_request request;
    FG_TRY(check_key(record, &request));
    memcpy(record->arch, request.arch, sizeof record->arch);
    return FG_OK;
}

fg_record_judge fg_record_judge_open(const fg_request *known) {
    return (fg_record_judge){known, -1, json_object(), json_object()};
}

void fg_record_judge_close(fg_record_judge *judge) {
    json_decref(judge->digests);
    json_decref(judge->objections);
}

// A variant's digest stays empty.
static fg_status try_tiling(fg_request request, const char *tiling, char digest[FG_DIGEST_BYTES]) {
    if (!request.variant) return as_objection(fg_tiling_digest(&request, tiling, digest));
    char full[FG_TILING_BYTES];
    fg_status status = FG_ERROR_INVALID;
    snprintf(request.tiling, sizeof request.tiling, "%s", tiling);
    for (size_t i = 0; status == FG_ERROR_INVALID && i < FG_COUNT(STAND_INS); i++) {
        request.variant = STAND_INS[i];
        status = as_objection(fg_complete_tiling(&request, full));
    }
    return status;
}

fg_status fg_record_judge_check(fg_record_judge *judge, const fg_record *record) {
    fg_request request;
    FG_TRY(check_key(record, &request));
    if (strcasecmp(request.arch, record->arch) != 0)
        return FG_FAIL(FG_ERROR_INVALID, "arch is '%s', not '%s'", record->arch, request.arch);
    if (judge->known && strcasecmp(judge->known->spec, record->spec) == 0)
        return fg_record_check(record, judge->known);
    if (request.invariant)
        return FG_FAIL(FG_ERROR_INVALID, "batch-invariant plans take no tiling from a record");
    if (!record->pinned && judge->nvrtc < 0) judge->nvrtc = installed_nvrtc();
    FG_TRY(check_provenance(record, judge->nvrtc));

    char key[FG_SPEC_BYTES + FG_ARCH_BYTES + FG_TILING_BYTES], digest[FG_DIGEST_BYTES] = "";
    snprintf(key, sizeof key, "%s %s %s", request.spec, request.arch, record->tiling);
    if (request.variant) memset(key + fg_find_variant_hash(key), '0', FG_HASH_DIGITS);
    const char *objection = json_string_value(json_object_get(judge->objections, key)),
               *found = json_string_value(json_object_get(judge->digests, key));
    if (objection) return FG_FAIL(FG_ERROR_INVALID, "%s", objection);
    if (!found) {
        const fg_status status = try_tiling(request, record->tiling, digest);
        if (status == FG_ERROR_INVALID)
            json_object_set_new(judge->objections, key, json_string(fg_last_error()));
        FG_TRY(status);
        json_object_set_new(judge->digests, key, json_string(digest));
    }
    return request.variant ? FG_OK : check_digest(record, found ? found : digest);
}
