// The tables of this folder as JSON, for front ends. docs/api.md describes it.
#include "flashgen/tools.h"
#include "runtime/os/json.h"
#include "runtime/problem/arguments.h"
#include "runtime/problem/dtype.h"
#include "runtime/problem/schema.h"

static json_t *describe_field(const fg_field *f) {
    fg_phrase help = {""};
    if (f->help) fg_phrase_add(&help, "", f->help);
    if (f->kind == FG_FIELD_FEATURES) fg_phrase_add(&help, " ", fg_field_words(f, ", ").text);
    return json_pack("{s:s s:b s:b s:s* s:s s:s* s:s}", "name", f->key, "switch",
                     f->kind == FG_FIELD_SWITCH, "single", f->single, "help",
                     f->help ? help.text : NULL, "shown",
                     f->shown ? f->shown : fg_field_words(f, "|").text, "default", f->initial,
                     "allowed", fg_field_allowed(f).text);
}

static json_t *describe_dtype(int32_t dtype) {
    const fg_dtype *t = &FG_DTYPES[dtype];
    return json_pack("{s:s s:i s:s s:i s:b s:b s:b}", "name", t->name, "value", dtype, "array_name",
                     t->array_name, "bits", t->bits, "qkv", (t->uses & FG_FOR_QKV) != 0, "cache",
                     (t->uses & FG_FOR_CACHE) != 0, "scaled", t->scaled);
}

static json_t *describe_argument(const fg_argument *a) {
    static const char *const KINDS[] = {[FG_ARGUMENT_REAL] = "real",
                                        [FG_ARGUMENT_LENGTH] = "length",
                                        [FG_ARGUMENT_BOUND] = "bound",
                                        [FG_ARGUMENT_TENSOR] = "tensor",
                                        [FG_ARGUMENT_ADDRESS] = "address"};
    return json_pack("{s:s s:s s:i s:I s:i s:s*}", "name", a->name, "kind", KINDS[a->kind],
                     "offset", (int)a->offset, "feature", (json_int_t)a->feature, "rank", a->rank,
                     "help", a->help);
}

fg_status fg_schema(char **text) {
    FG_REQUIRE(text);
    json_t *fields = json_array(), *dtypes = json_array(), *arguments = json_array();
    int failed = 0;
    for (const fg_field *f = FG_FIELDS; f->key; f++)
        failed |= json_array_append_new(fields, describe_field(f));
    for (int32_t dtype = 0; dtype < FG_MOST_DTYPES; dtype++) {
        if (FG_DTYPES[dtype].name) failed |= json_array_append_new(dtypes, describe_dtype(dtype));
    }
    for (const fg_argument *a = FG_ARGUMENTS; a->name; a++)
        failed |= json_array_append_new(arguments, describe_argument(a));
    json_t *schema =
        json_pack("{s:o s:o s:o}", "fields", fields, "dtypes", dtypes, "arguments", arguments);
    *text = failed || !schema ? NULL : fg_json_format(schema, JSON_COMPACT);
    json_decref(schema);
    return *text ? FG_OK : FG_OUT_OF_MEMORY();
}
