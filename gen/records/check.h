// Whether plans can use a tuning record.
#ifndef FG_RECORD_CHECK_H
#define FG_RECORD_CHECK_H

#include <jansson.h>

#include "gen/records/record.h"

// In each of these, FG_ERROR_INVALID is an objection to the record. Any other failure says nothing
// about it.

// Fails unless its tiling is possible for the request, and it is pinned or was measured with
// today's code and NVRTC.
fg_status fg_record_check(const fg_record *record, const fg_request *request);

// Fails unless some plan, on some machine, could have the record's key. Spells its arch as plans
// do.
fg_status fg_record_check_key(fg_record *record);

// Checks many records without their requests, running the templates once for each tiling.
typedef struct fg_record_judge {
    const fg_request *known; // or NULL. No other variant's text is known.
    int nvrtc;
    json_t *digests, *objections; // by kernel and tiling
} fg_record_judge;

fg_record_judge fg_record_judge_open(const fg_request *known);
void fg_record_judge_close(fg_record_judge *judge);

// Both checks. A variant's record is given the benefit of the doubt, if its text is not known.
fg_status fg_record_judge_check(fg_record_judge *judge, const fg_record *record);

#endif
