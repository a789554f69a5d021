#include "runtime/problem/inputs.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static double number_or(const json_t *json, double otherwise) {
    return json_is_number(json) ? json_number_value(json) : otherwise;
}

static json_t *number_if(bool present, double x) { return present ? json_real(x) : json_null(); }

static bool read_input(json_t *json, fg_input *input) {
    const char *name, *type;
    json_t *fallback = NULL, *min = NULL, *max = NULL;
    int gradient = 0, *covers = memset(input->covers, 0, sizeof input->covers);
    if (json_unpack(json, "{s:s s:s s:i s:i s?b s?o s?o s?o s?[iiii]}", "name", &name, "type",
                    &type, "rank", &input->rank, "slot", &input->slot, "gradient", &gradient,
                    "default", &fallback, "min", &min, "max", &max, "covers", covers, covers + 1,
                    covers + 2, covers + 3) != 0) {
        return false;
    }
    input->type = fg_dtype_named(type, FG_FOR_INPUT);
    input->argument = *name == '.' ? fg_argument_named(name + 1) : NULL;
    input->gradient = gradient;
    input->has_default = json_is_number(fallback);
    input->default_value = json_number_value(fallback);
    input->min = number_or(min, -INFINITY), input->max = number_or(max, INFINITY);
    const bool suits_scalar = input->type == FG_DTYPE_I32 || input->type == FG_DTYPE_F32;
    return input->type && (input->rank || suits_scalar) && input->rank >= 0 && input->rank <= 4 &&
           input->slot >= 0 &&
           input->slot < (input->rank ? FG_MOST_INPUT_TENSORS : FG_MOST_SCALARS) &&
           (size_t)snprintf(input->name, sizeof input->name, "%s", name) < sizeof input->name;
}

bool fg_inputs_from_json(json_t *json, fg_inputs *inputs) {
    if (json_array_size(json) > FG_COUNT(inputs->of)) return false;
    inputs->count = (int)json_array_size(json);
    for (int i = 0; i < inputs->count; i++) {
        if (!read_input(json_array_get(json, (size_t)i), &inputs->of[i])) return false;
    }
    return true;
}

json_t *fg_inputs_to_json(const fg_inputs *inputs) {
    json_t *list = json_array();
    for (const fg_input *in = inputs->of; in < inputs->of + inputs->count; in++) {
        json_t *input = json_pack(
            "{s:s s:s s:i s:i s:b s:o s:o s:o s:[iiii]}", "name", in->name, "type",
            FG_DTYPES[in->type].array_name, "rank", in->rank, "slot", in->slot, "gradient",
            in->gradient, "default", number_if(in->has_default, in->default_value), "min",
            number_if(isfinite(in->min), in->min), "max", number_if(isfinite(in->max), in->max),
            "covers", in->covers[0], in->covers[1], in->covers[2], in->covers[3]);
        if (json_array_append_new(list, input) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}
