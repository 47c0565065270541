/* The device keeps the sequences and chooses the tokens. A host only says how large things are, and when to stop. */
#include "generate.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_SETTINGS = 256, LEAST_CAPACITY = 256, MOST_TOKENS = 1 << 24 };

typedef struct {
    pumice_program *program;
    pumice_error *error;
    int32_t settings[MOST_SETTINGS];
    int64_t setting_count, context, chunk, pad, rows, capacity;
    const pumice_tensor *outputs; /* Of the last call. */
    char warning[1024];           /* Since the last token. */
} decoder;

static bool refuse(decoder *d, pumice_status status, const char *message)
{
    d->error->status = status;
    snprintf(d->error->message, sizeof d->error->message, "%s", message);
    return false;
}

static pumice_tensor integers(int rank, int64_t first, int64_t second, int32_t *data)
{
    return (pumice_tensor){PUMICE_INT32, rank, {first, second}, data};
}

/* An empty tensor, whose shape is all that a method needs. */
static pumice_tensor sizes(const decoder *d, int64_t length)
{
    return (pumice_tensor){PUMICE_INT32, 6, {0, d->rows, length, 1, d->capacity, 1}, NULL};
}

static bool call(decoder *d, const char *method, const pumice_tensor *inputs, size_t count, size_t results)
{
    size_t found;
    if (pumice_run(d->program, method, inputs, count, &d->outputs, &found, d->error))
        return false;
    if (pumice_warning(d->program))
        snprintf(d->warning, sizeof d->warning, "%s", pumice_warning(d->program));
    bool fits = found == results;
    for (size_t i = 0; fits && i < found; i++)
        fits = d->outputs[i].dtype == PUMICE_INT32 && d->outputs[i].rank == 1;
    return fits || refuse(d, PUMICE_FILE_ERROR, "The file's methods are not those of a language model.");
}

static bool advance(decoder *d, int64_t length)
{
    pumice_tensor given = sizes(d, length);
    return call(d, length > 1 ? "prompt" : "step", &given, 1, 0);
}

static bool choose(decoder *d)
{
    pumice_tensor given = sizes(d, 1);
    return call(d, "choose", &given, 1, 1) &&
           (d->outputs[0].shape[0] == d->rows || refuse(d, PUMICE_FILE_ERROR, "The file gives too few tokens."));
}

static bool read_defaults(decoder *d, uint64_t seed)
{
    if (!pumice_input(d->program, "choose", 0, NULL))
        return refuse(d, PUMICE_INPUT_ERROR, "This file does not generate. Save what pumice.from_pretrained gives.");
    if (!call(d, "defaults", NULL, 0, 2))
        return false;
    d->setting_count = d->outputs[0].shape[0];
    if (d->setting_count < 2 || d->setting_count > MOST_SETTINGS || d->outputs[1].shape[0] != 3)
        return refuse(d, PUMICE_FILE_ERROR, "The file's settings are not those of a language model.");
    int32_t limits[3];
    memcpy(d->settings, d->outputs[0].data, (size_t)d->setting_count * sizeof *d->settings);
    memcpy(d->settings, &seed, sizeof seed);
    memcpy(limits, d->outputs[1].data, sizeof limits);
    d->context = limits[0], d->chunk = limits[1], d->pad = limits[2];
    return true;
}

/* Leaves room for the sequence to double, since each capacity has commands of its own. */
static void make_room(decoder *d, int64_t length, int64_t end)
{
    if (length > d->capacity)
        d->capacity = 2 * length < LEAST_CAPACITY ? LEAST_CAPACITY : 2 * length;
    d->capacity = d->capacity < end ? d->capacity : end;
}

static bool load(decoder *d, const int64_t *prompt, int64_t length)
{
    size_t each = (size_t)(d->rows * d->capacity);
    int32_t *tokens = calloc(3 * each, sizeof *tokens), cursor[] = {0, (int32_t)length};
    if (!tokens)
        return refuse(d, PUMICE_DEVICE_ERROR, "The host is out of memory.");
    int32_t *places = tokens + each, *seen = places + each;
    memset(places, 0xFF, 2 * each * sizeof *tokens);
    for (int64_t row = 0; row < d->rows; row++) {
        for (int32_t i = 0, place = 0; i < length; i++) {
            int64_t token = prompt[row * length + i], at = row * d->capacity + i;
            if (token >= 0) {
                tokens[at] = seen[at] = token < INT32_MAX ? (int32_t)token : INT32_MAX;
                places[at] = place++;
            }
        }
    }
    const pumice_tensor inputs[] = {
        sizes(d, 1),
        integers(2, d->rows, d->capacity, tokens),
        integers(2, d->rows, d->capacity, places),
        integers(2, d->rows, d->capacity, seen),
        integers(1, 2, 0, cursor),
        integers(1, d->setting_count, 0, d->settings),
    };
    bool loaded = call(d, "load", inputs, 6, 0);
    free(tokens);
    return loaded;
}

static bool take_prompt(decoder *d, const int64_t *prompt, int64_t length)
{
    int64_t most = d->chunk > d->rows ? d->chunk / d->rows : 1;
    bool fine = load(d, prompt, length);
    for (int64_t left = length; fine && left > 0; left -= most)
        fine = advance(d, left < most ? left : most);
    return fine;
}

/* `columns` has room for the tokens of every step. Gives how many steps there were, or -1. */
static int64_t take_steps(decoder *d, const generation *how, int64_t length, int64_t end, int64_t *columns, bool *ended)
{
    int64_t made = 0;
    for (int64_t running = d->rows; running && length + made < end; made++) {
        make_room(d, length + made + 1, end);
        if ((made && !advance(d, 1)) || !choose(d))
            return -1;
        int64_t *column = columns + made * d->rows;
        for (int64_t row = 0; row < d->rows; row++) {
            int32_t word; /* A stop comes complemented. */
            memcpy(&word, (const char *)d->outputs[0].data + row * (int64_t)sizeof word, sizeof word);
            column[row] = ended[row] ? d->pad : word < 0 ? ~word : word;
            running -= word < 0 && !ended[row];
            ended[row] |= word < 0;
        }
        how->receive(column, (size_t)d->rows, *d->warning ? d->warning : NULL);
        *d->warning = '\0';
    }
    return made;
}

static bool run(decoder *d, const pumice_tensor *prompt, const generation *how, pumice_tensor *result)
{
    int rank = prompt->rank;
    int64_t length = rank == 1 || rank == 2 ? prompt->shape[rank - 1] : 0;
    d->rows = rank == 2 ? prompt->shape[0] : 1;
    if (prompt->dtype != PUMICE_INT64 || length < 1 || d->rows < 1)
        return refuse(d, PUMICE_INPUT_ERROR, "The prompt must be integers: one sequence of tokens, or rows of them.");
    if (length >= d->context) {
        d->error->status = PUMICE_INPUT_ERROR;
        snprintf(d->error->message, sizeof d->error->message,
                 "The prompt has %lld tokens, and the model's context is %lld. Shorten it.", (long long)length,
                 (long long)d->context);
        return false;
    }
    int64_t end = how->count < d->context - length ? length + how->count : d->context, made = -1;
    if (d->rows > MOST_TOKENS / end)
        return refuse(d, PUMICE_INPUT_ERROR, "Those are too many tokens at once. Pass fewer sequences.");
    int64_t *columns = calloc((size_t)(d->rows * end), sizeof *columns), *all = calloc((size_t)(d->rows * end), 8);
    bool *ended = calloc((size_t)d->rows, sizeof *ended);
    make_room(d, length + 1, end);
    if (!columns || !all || !ended)
        refuse(d, PUMICE_DEVICE_ERROR, "The host is out of memory.");
    else if (take_prompt(d, prompt->data, length))
        made = take_steps(d, how, length, end, columns, ended);
    for (int64_t row = 0, *next = all; made >= 0 && row < d->rows; row++)
        for (int64_t i = 0; i < length + made; i++)
            *next++ = i < length ? ((int64_t *)prompt->data)[row * length + i] : columns[(i - length) * d->rows + row];
    *result = *prompt;
    result->shape[rank - 1] = length + made;
    result->data = all;
    free(columns);
    free(ended);
    return made >= 0;
}

pumice_status generate(pumice_program *program, const pumice_tensor *prompt, const generation *how,
                       pumice_tensor *result, pumice_error *error)
{
    decoder d = {.program = program, .error = error};
    result->data = NULL;
    return read_defaults(&d, how->seed) && run(&d, prompt, how, result) ? PUMICE_OK : error->status;
}
