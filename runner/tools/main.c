/* pumice-run: runs a .pumice file on .npy files. */
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "generate.h"
#include "npy.h"
#include "os.h"
#include "pumice.h"

enum { USAGE_ERROR = 64, MAX_PATH_BYTES = 4096 };

static const char USAGE[] =
    "usage: pumice-run MODEL.pumice [INPUT.npy ...] [options] [--then [INPUT.npy ...] [options]] ...\n"
    "\n"
    "Inputs go in order, or by name as NAME=INPUT.npy.\n"
    "\n"
    "For each call:\n"
    "  -o, --output DIR  write DIR/out0.npy, DIR/out1.npy, ...\n"
    "  --method NAME     by default \"forward\", or the only method\n"
    "  --reset           first put the state back as it was when compiled\n"
    "  --repeat N        make the call N times, with the state carried on\n"
    "  --time N          afterwards make it N times more, and print how long that took\n"
    "  --generate N      for a language model: print up to N tokens that follow the ids in the one input\n"
    "  --seed N          for those, if the model draws them; by default, the time\n"
    "  --then            start another call, on the state that this one leaves\n"
    "\n"
    "For the program:\n"
    "  --device NAME     an index or part of a name; by default PUMICE_DEVICE, or else the best one\n"
    "  --cache FILE      keep the driver's compiled kernels here\n"
    "  --load-state FILE start from the state in this file\n"
    "  --save-state FILE write the state there after the last call, unless one stopped the run\n"
    "  --keep-going      go on to the next call after one fails\n";

typedef struct {
    const char *method, *folder;
    const char **paths;
    size_t input_count;
    bool reset;
    long repeats, timed, generated;
    const char *seed;
} request;

typedef struct {
    const char *model, *state_in, *state_out;
    pumice_options options;
    bool keep_going;
    request *requests;
    size_t count;
} command;

PRINTF_LIKE(2) static int complain(int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("pumice-run: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    return status;
}

static bool parse_count(const char *text, long *count)
{
    char *end;
    *count = strtol(text, &end, 10);
    return !*end && *count > 0 && *count <= 10000000;
}

static bool set_option(command *c, request *r, const char *name, const char *value)
{
    if (!strcmp(name, "-o") || !strcmp(name, "--output"))
        r->folder = value;
    else if (!strcmp(name, "--method"))
        r->method = value;
    else if (!strcmp(name, "--device"))
        c->options.device = value;
    else if (!strcmp(name, "--cache"))
        c->options.pipeline_cache = value;
    else if (!strcmp(name, "--load-state"))
        c->state_in = value;
    else if (!strcmp(name, "--save-state"))
        c->state_out = value;
    else if (!strcmp(name, "--seed"))
        return *(r->seed = value) && value[strspn(value, "0123456789")] == '\0';
    else
        return (!strcmp(name, "--generate") && parse_count(value, &r->generated)) ||
               (!strcmp(name, "--repeat") && parse_count(value, &r->repeats)) ||
               (!strcmp(name, "--time") && parse_count(value, &r->timed));
    return true;
}

static int parse(int argc, char **argv, command *c, const char **paths)
{
    request *r = &c->requests[c->count++];
    r->paths = paths;
    for (int i = 1; i < argc; i++) {
        const char *word = argv[i];
        if (!strcmp(word, "--then")) {
            paths += r->input_count;
            r = &c->requests[c->count++];
            r->paths = paths;
        } else if (!strcmp(word, "--reset")) {
            r->reset = true;
        } else if (!strcmp(word, "--keep-going")) {
            c->keep_going = true;
        } else if (word[0] != '-') {
            *(c->model ? &r->paths[r->input_count++] : &c->model) = word;
        } else if (++i == argc || !set_option(c, r, word, argv[i])) {
            return complain(USAGE_ERROR, "%s is not an option, or lacks a suitable value. See --help.", word);
        }
    }
    return c->model ? 0 : complain(USAGE_ERROR, "no model was named.\n%s", USAGE);
}

/* The number of the input whose name is the first `length` bytes of `text`, or SIZE_MAX. */
static size_t input_named(const pumice_program *program, const request *r, const char *text, size_t length)
{
    const char *name;
    for (size_t i = 0; (name = pumice_input(program, r->method, i, NULL)); i++)
        if (strlen(name) == length && !strncmp(name, text, length))
            return i;
    return SIZE_MAX;
}

static void warn_of_a_slip(const pumice_program *program, const request *r, const char *path, size_t place)
{
    const char *stem = path + strlen(path);
    while (stem > path && !pm_is_separator(stem[-1]))
        stem--;
    const char *dot = strrchr(stem, '.');
    const char *name = pumice_input(program, r->method, place, NULL);
    size_t namesake = input_named(program, r, stem, dot ? (size_t)(dot - stem) : strlen(stem));
    if (name && namesake != SIZE_MAX && namesake != place)
        complain(0,
                 "warning: files are taken in the order given, so %s goes to '%s'. Write NAME=FILE to choose by name.",
                 path, name);
}

/* Gives each input its file: those that are named first, and then the rest in order. */
static int place_inputs(const pumice_program *program, const request *r, const char **paths)
{
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0, next = 0; i < r->input_count; i++) {
            const char *word = r->paths[i], *equals = pm_file_size(word) < 0 ? strchr(word, '=') : NULL;
            if (equals && pass == 0) {
                size_t place = input_named(program, r, word, (size_t)(equals - word));
                if (place == SIZE_MAX)
                    return complain(PUMICE_INPUT_ERROR,
                                    "%s is no file, and names no input. `pumice inspect` lists them.", word);
                if (place >= r->input_count || paths[place])
                    return complain(PUMICE_INPUT_ERROR,
                                    "%s names an input twice, or another is missing. Give each once.", word);
                paths[place] = equals + 1;
            } else if (!equals && pass == 1) {
                while (paths[next])
                    next++;
                warn_of_a_slip(program, r, paths[next] = word, next);
            }
        }
    }
    return 0;
}

static int read_inputs(const pumice_program *program, const request *r, const char **paths, pumice_tensor *inputs)
{
    for (size_t i = 0; i < r->input_count; i++) {
        const char *problem = npy_read(paths[i], &inputs[i]);
        if (problem)
            return complain(PUMICE_INPUT_ERROR, "cannot read %s: %s.", paths[i], problem);
        pumice_tensor wanted;
        pumice_dtype given = inputs[i].dtype;
        if (pumice_input(program, r->method, i, &wanted) && npy_convert(&inputs[i], wanted.dtype))
            complain(0, "converted %s from %s to %s.", paths[i], pumice_dtype_name(given),
                     pumice_dtype_name(wanted.dtype));
    }
    return 0;
}

static int write_outputs(const char *folder, const pumice_tensor *outputs, size_t count)
{
    char path[MAX_PATH_BYTES];
    if (strlen(folder) + 32 > sizeof path)
        return complain(PUMICE_FILE_ERROR, "the output folder's name is too long.");
    for (size_t length = 1; length <= strlen(folder); length++) {
        if (pm_is_separator(folder[length]) || !folder[length]) {
            snprintf(path, sizeof path, "%.*s", (int)length, folder);
            pm_make_folder(path); /* If it fails for any reason but being there, writing will say so. */
        }
    }
    for (size_t i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s/out%zu.npy", *folder ? folder : ".", i);
        const char *problem = npy_write(path, &outputs[i]);
        if (problem)
            return complain(PUMICE_FILE_ERROR, "cannot write %s: %s.", path, problem);
    }
    return 0;
}

static void print_outputs(const pumice_tensor *outputs, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        printf("out%zu: %s[", i, pumice_dtype_name(outputs[i].dtype));
        for (int dim = 0; dim < outputs[i].rank; dim++)
            printf("%s%lld", dim ? ", " : "", (long long)outputs[i].shape[dim]);
        puts("]");
    }
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int time_calls(pumice_program *program, const request *r, const pumice_tensor *inputs)
{
    double *times = calloc((size_t)r->timed, sizeof *times);
    if (!times)
        return complain(PUMICE_DEVICE_ERROR, "%s.", strerror(errno));
    pumice_error error = {0};
    for (long i = 0; i < r->timed && !error.status; i++) {
        const pumice_tensor *outputs;
        size_t count;
        double start = pm_milliseconds();
        pumice_run(program, r->method, inputs, r->input_count, &outputs, &count, &error);
        times[i] = pm_milliseconds() - start;
    }
    qsort(times, (size_t)r->timed, sizeof *times, ascending);
    if (!error.status)
        printf("%ld calls on %s (plan for %s): median %.3f ms, fastest %.3f, slowest %.3f\n", r->timed,
               pumice_device_name(program), pumice_target_name(program), times[r->timed / 2], times[0],
               times[r->timed - 1]);
    free(times);
    return error.status ? complain((int)error.status, "%s", error.message) : 0;
}

static pumice_program *volatile running;

static void interrupt(int number)
{
    signal(number, SIG_DFL); /* A second Ctrl-C ends the process. */
    pumice_interrupt(running);
    running = NULL;
}

/* Ctrl-C fails a call that is in a loop. After any other, it ends the process as usual. */
static void run_stoppably(pumice_program *program, const request *r, const pumice_tensor *inputs,
                          const pumice_tensor **outputs, size_t *count, pumice_error *error)
{
    running = program;
    void (*before)(int) = signal(SIGINT, interrupt);
    pumice_run(program, r->method, inputs, r->input_count, outputs, count, error);
    signal(SIGINT, before);
    if (!running && error->status != PUMICE_INTERRUPTED)
        raise(SIGINT);
}

static int make_calls(pumice_program *program, const request *r, const pumice_tensor *inputs)
{
    pumice_error error = {0};
    const pumice_tensor *outputs = NULL;
    size_t count = 0;
    if (r->reset)
        pumice_reset(program, &error);
    bool warned = false;
    for (long i = 0; (i == 0 || i < r->repeats) && !error.status; i++) {
        run_stoppably(program, r, inputs, &outputs, &count, &error);
        if (!error.status && !warned && (warned = pumice_warning(program)))
            complain(0, "warning: %s", pumice_warning(program));
    }
    if (error.status)
        return complain((int)error.status, "%s", error.message);
    print_outputs(outputs, count);
    int status = r->folder ? write_outputs(r->folder, outputs, count) : 0;
    return status || !r->timed ? status : time_calls(program, r, inputs);
}

static void print_tokens(const int64_t *tokens, size_t count, const char *warning)
{
    if (warning)
        complain(0, "warning: %s", warning);
    for (size_t i = 0; i < count; i++)
        printf("%lld%c", (long long)tokens[i], i + 1 < count ? ' ' : '\n');
    fflush(stdout);
}

static int generate_tokens(pumice_program *program, const request *r)
{
    if (r->input_count != 1 || r->method || r->repeats || r->timed || r->reset)
        return complain(USAGE_ERROR, "--generate takes one file of token ids, and no options but --seed and -o.");
    pumice_tensor prompt = {0}, result;
    const char *problem = npy_read(r->paths[0], &prompt);
    if (problem) {
        free(prompt.data);
        return complain(PUMICE_INPUT_ERROR, "cannot read %s: %s.", r->paths[0], problem);
    }
    npy_convert(&prompt, PUMICE_INT64);
    uint64_t now = (uint64_t)time(NULL) << 32 ^ (uint64_t)(pm_milliseconds() * 1e6);
    uint64_t seed = r->seed ? strtoull(r->seed, NULL, 10) : now;
    pumice_error error;
    int status = (int)generate(program, &prompt, &(generation){r->generated, seed, print_tokens}, &result, &error);
    status = status ? complain(status, "%s", error.message) : r->folder ? write_outputs(r->folder, &result, 1) : 0;
    free(result.data);
    free(prompt.data);
    return status;
}

static int serve(pumice_program *program, const request *r)
{
    if (r->generated)
        return generate_tokens(program, r);
    if (r->seed)
        return complain(USAGE_ERROR, "--seed is only for --generate.");
    if (!r->method && pumice_input(program, "choose", 0, NULL) && !pumice_input(program, NULL, 0, NULL))
        return complain(USAGE_ERROR, "this is a language model. Give it a file of token ids, and --generate N.");
    pumice_tensor *inputs = calloc(r->input_count + 1, sizeof *inputs);
    const char **paths = calloc(r->input_count + 1, sizeof *paths);
    int status = inputs && paths ? place_inputs(program, r, paths) : complain(PUMICE_DEVICE_ERROR, "out of memory.");
    if (!status)
        status = read_inputs(program, r, paths, inputs);
    if (!status)
        status = make_calls(program, r, inputs);
    for (size_t i = 0; inputs && i < r->input_count; i++)
        free(inputs[i].data);
    free(paths);
    free(inputs);
    return status;
}

static int serve_all(pumice_program *program, const command *c)
{
    int first_failure = 0;
    for (size_t i = 0; i < c->count && (!first_failure || c->keep_going); i++) {
        int status = serve(program, &c->requests[i]);
        first_failure = first_failure ? first_failure : status;
    }
    return first_failure;
}

static int execute(const command *c)
{
    pumice_program *program;
    pumice_error error;
    if (pumice_load(c->model, &c->options, &program, &error))
        return complain((int)error.status, "%s: %s", c->model, error.message);
    int status = 0;
    if (c->state_in && pumice_load_state(program, c->state_in, &error))
        status = complain((int)error.status, "%s: %s", c->state_in, error.message);
    bool loaded = !status;
    status = loaded ? serve_all(program, c) : status;
    if (loaded && (!status || c->keep_going) && c->state_out && pumice_save_state(program, c->state_out, &error))
        status = complain((int)error.status, "%s", error.message);
    pumice_free(program);
    return status;
}

int main(int argc, char **argv)
{
    if (!(argv = pm_arguments(&argc, argv)))
        return complain(PUMICE_DEVICE_ERROR, "out of memory.");
    for (int i = 1; i < argc; i++)
        if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h"))
            return fputs(USAGE, stdout) < 0;
    command c = {.requests = calloc((size_t)argc + 1, sizeof *c.requests)};
    const char **paths = calloc((size_t)argc + 1, sizeof *paths);
    int status = c.requests && paths ? parse(argc, argv, &c, paths) : complain(PUMICE_DEVICE_ERROR, "out of memory.");
    if (!status)
        status = execute(&c);
    free(paths);
    free(c.requests);
    return status;
}
