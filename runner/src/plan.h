/* A file's contents, checked. docs/file-format.md gives the meaning of each field. */
#ifndef PUMICE_PLAN_H
#define PUMICE_PLAN_H

#include "json.h"

#define LIST(type)    \
    struct {          \
        type *at;     \
        size_t count; \
    }
#define FOR(type, item, list) for (type *item = (list).at; item && item < (list).at + (list).count; item++)

/* Reads a JSON array into a LIST, with `read(r, element, &item, context)`. */
#define READ_LIST(r, list, array, read, context)                            \
    do {                                                                    \
        const json *source_ = (array);                                      \
        if (TAKE((list).at, (r)->memory, source_->count, (r)->error))       \
            EACH (element_, source_)                                        \
                if (is_sound(r))                                            \
                    read(r, element_, &(list).at[(list).count++], context); \
    } while (0)

enum { IMAGE_WIDTH = 4096, MAX_BINDINGS = 256, MAX_CONSTANTS = 256, SAMPLED_IMAGES = 16, STORAGE_IMAGES = 4 };

enum { MAX_HEADER_BYTES = 100000000, MAX_LOOPS = 6, MAX_ROUNDS = 1 << 20, MAX_AT_ONCE = 1024 };

#define MAX_BYTES ((int64_t)1 << 48) /* More than any device has, and little enough to add up without overflow. */

typedef enum {
    FEATURE_INT8,
    FEATURE_INT16,
    FEATURE_INT64,
    FEATURE_FLOAT16,
    FEATURE_FLOAT64,
    FEATURE_STORAGE8,
    FEATURE_STORAGE16,
    FEATURE_SUBGROUP_OPS,
    FEATURE_SUBGROUP_PINNING,
    FEATURE_FLOAT_CONTROLS,
    FEATURE_MEMORY_MODEL,
    FEATURE_INTEGER_DOT,
    FEATURE_MATRIX,
    FEATURE_MATRIX2,
    FEATURE_FLOAT64_CONTROLS,
    FEATURE_MATRIX_BFLOAT16,
    FEATURE_COUNT
} feature;

#define BIT(number) (1u << (number))
extern const char *const pm_feature_names[FEATURE_COUNT];

typedef struct {
    const char *name;
    const uint8_t *data;
    size_t size;
} blob;

typedef struct expression {
    enum { ADD, MUL, FLOORDIV, MOD, LEAST, MOST, EQ, LE, CONSTANT, SYMBOL } op;
    int64_t value; /* A constant, or a symbol's number. Each loop's start and count come after the method's own. */
    LIST(struct expression) operands;
} expression;

typedef enum { WEIGHTS, STATE, ARENA, INPUT, OUTPUT, STATUS, WEIGHT_IMAGE, IMAGE, SPACE_COUNT } space;

typedef struct {
    space space;
    size_t buffer;
    expression offset, size;
    bool writes;
} window;

typedef struct {
    const blob *blob;
    uint64_t offset;
} placement;

typedef struct {
    uint64_t size;
    LIST(placement) contents;
    bool grows, scratch;
} block;

typedef struct {
    const char *name;
    pumice_tensor form;
    size_t block;
    uint64_t offset;
} variable;

typedef LIST(variable) variables;

typedef struct {
    int64_t plan;      /* The checksum of the one whose state it was, or -1. */
    variables tensors; /* Each form has data, in the file. */
} saved_state;

typedef struct {
    expression size;
    uint32_t texel;
    const blob *blob;
} image_form;

typedef struct {
    uint32_t m, n, k;
    pumice_dtype operand, accumulator;
} matrix_shape;

typedef LIST(matrix_shape) matrix_shapes;

typedef enum { STORAGE_BUFFER, SAMPLED_IMAGE, STORAGE_IMAGE } binding_kind;

typedef struct {
    const char *name;
    const blob *spirv;
    uint32_t bindings, buffers, constants, invocations, shared_bytes, subgroup_size, features, minor_version;
    matrix_shapes matrix_shapes;
    binding_kind *kinds;
} kernel;

typedef struct {
    expression end, step;
} loop;

typedef struct {
    size_t kernel;
    LIST(window) windows;
    LIST(expression) constants, groups;
    bool barrier;
    expression guard, flops, work; /* Negative work is not known. */
    LIST(loop) loops;
    window *indirect;
} dispatch;

typedef struct {
    const char *message;
    expression size; /* A check's bound, or what a condition needs to be nonzero. */
} check;

typedef struct {
    const char *op, *source, *module;
    const json *keep_fp32; /* Strings. */
} overflow;

typedef struct {
    LIST(size_t) inputs, outputs;
    LIST(expression) arenas;
    LIST(image_form) images;
    LIST(dispatch) dispatches;
    LIST(check) checks;
    LIST(overflow) overflows;
    bool late_checks, is_last;
    bool writes_state, binds; /* State that does not grow; a symbol, by an output. */
    bool *uses;               /* For each of the method's symbols. */
} segment;

typedef LIST(struct stage) stage_list;

struct stage {
    enum { SEGMENT_STAGE, BRANCH_STAGE, LOOP_STAGE } kind;
    segment *segment;
    expression size; /* A branch's condition, or a loop's first turns. */
    stage_list body, otherwise;
    expression at_once;
    size_t more;
    const char *op, *source;
};

typedef struct {
    const char *name;
    pumice_dtype dtype;
    LIST(expression) shape, strides;
    expression *size, *room;
    const blob *blob;
} value;

typedef struct {
    const char *name;
    int64_t low, high, scale, shift;
    size_t value;
    int dim; /* -1 for a number. */
} symbol;

typedef struct {
    size_t input, value;
} write_back;

typedef struct method {
    const char *name;
    const char *host_operator; /* The first, if it has any. Its stages are then not read. */
    LIST(symbol) symbols;
    LIST(value) values;
    LIST(size_t) inputs, outputs;
    const char **output_names;
    stage_list stages;
    LIST(segment) segments; /* With those of every branch and loop. */
    LIST(check) conditions;
    LIST(write_back) write_backs;
    LIST(struct method) variants;
} method;

typedef struct {
    const char *name;
    uint32_t checksum; /* Of its text, which names its blobs by their contents. */
    uint32_t minor_version, target_features, needed_features;
    uint64_t offset_alignment;
    bool software;
    LIST(uint32_t) vendors;
    matrix_shapes matrix_shapes;
    LIST(kernel) kernels;
    LIST(block) weights, state;
    variables variables;
    LIST(image_form) images;
    LIST(method) methods;
    LIST(const segment *) segments; /* Of all methods and their variants. */
} plan;

typedef struct {
    LIST(blob) blobs; /* Sorted by name. */
    LIST(plan) plans;
} bundle;

/* What the part of a plan that is being read may refer to. */
typedef struct {
    const bundle *bundle;
    const plan *plan;
    const method *method;
    const segment *segment;
    size_t loops;
} scope;

/* file.c, plan.c and method.c. Each calls only those after it here. */
bool pm_read_bundle(const uint8_t *data, size_t size, pool *memory, bundle *out, pumice_error *error);
void pm_read_plan(reader *r, const json *source, plan *out, const bundle *files);
void pm_read_method(reader *r, const json *source, method *out, scope in);

/* variables.c */
extern const char *const pm_safetensors_dtypes[PUMICE_DTYPE_COUNT];
void pm_read_variable(reader *r, const json *source, variable *out, scope in);
bool pm_read_state(const uint8_t *data, size_t size, pool *memory, saved_state *out, pumice_error *error);

/* names.c */
void pm_name_outputs(reader *r, const json *results, method *out);

/* parts.c */
int pm_compare_blobs(const void *a, const void *b); /* By name. */
const blob *pm_read_blob(reader *r, const json *name, scope in);
pumice_dtype pm_read_dtype(reader *r, const json *name);
void pm_read_image(reader *r, const json *source, image_form *out, scope in);

/* sizes.c */
void pm_read_size(reader *r, const json *source, expression *out, scope in);

#define UNKNOWN INT64_MIN /* A symbol that is not bound yet, and whatever depends on one or overflows. */

int64_t pm_evaluate(const expression *size, const int64_t *symbols);

/* UNKNOWN if an extent is, or is negative, or if there would be more than MAX_BYTES. */
int64_t pm_tensor_bytes(const pumice_tensor *tensor);

static inline bool is_image(space where) { return where == WEIGHT_IMAGE || where == IMAGE; }

#endif
