/* Uses the library as another program would: `host SCENARIO...`, among the files that test_library.py writes. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <pumice.h>

#ifndef O_BINARY
#define O_BINARY 0
#endif

#define CHECK(condition)                                                             \
    if (!(condition)) {                                                              \
        printf("host.c:%d: %s is false. %s\n", __LINE__, #condition, error.message); \
        exit(70);                                                                    \
    }
#define OK(call) CHECK((call) == PUMICE_OK)
#define REFUSED(call, status, text) CHECK((call) == PUMICE_##status && strstr(error.message, text))
#define HOLDS(data, ...) CHECK(!memcmp(data, (float[]){__VA_ARGS__}, sizeof(float[]){__VA_ARGS__}))
#define PAIRS(rows, ...)                                        \
    {                                                           \
        PUMICE_FLOAT32, 2, {rows, 2}, (float[]) { __VA_ARGS__ } \
    }
#define EIGHT(x)                                                     \
    {                                                                \
        PUMICE_FLOAT32, 1, {8}, (float[]) { x, x, x, x, x, x, x, x } \
    }

static pumice_error error;

static pumice_program *load(const char *path)
{
    pumice_program *program;
    OK(pumice_load(path, NULL, &program, &error));
    return program;
}

static pumice_buffer *buffer_with(pumice_program *program, const pumice_tensor *tensor)
{
    pumice_buffer *buffer;
    OK(pumice_create_buffer(program, &buffer, &error));
    CHECK(!pumice_buffer_tensor(buffer) && (!tensor || !pumice_upload(buffer, tensor, &error)));
    return buffer;
}

static const float *contents(pumice_buffer *buffer)
{
    static float values[8];
    OK(pumice_download(buffer, values, sizeof values, &error));
    return values;
}

/* The first element of the state of counter.pumice, which starts at 10, after `step` was added to it. */
static float count(pumice_program *program, float step)
{
    const pumice_tensor *outputs;
    size_t found;
    OK(pumice_run(program, "accumulate", &(pumice_tensor)EIGHT(step), 1, &outputs, &found, &error));
    return *(float *)outputs[0].data - step;
}

static void loading(void)
{
    enum { BEFORE = 70001, AFTER = 13 };
    int archive = open("archive", O_RDONLY | O_BINARY);
    size_t size = (size_t)lseek(archive, 0, SEEK_END) - BEFORE - AFTER;
    char *bytes = malloc(size + 1);
    CHECK(lseek(archive, BEFORE, SEEK_SET) == BEFORE && read(archive, bytes + 1, size) == (int)size);
    pumice_program *programs[2], *none;
    OK(pumice_load_memory(bytes + 1, size, NULL, &programs[0], &error));
    OK(pumice_load_fd(archive, BEFORE, size, NULL, &programs[1], &error));
    CHECK(lseek(archive, 0, SEEK_CUR) == (int)(BEFORE + size));

    REFUSED(pumice_load_memory(bytes + 1, size - 1, NULL, &none, &error), FILE_ERROR, "checksum");
    REFUSED(pumice_load_memory(NULL, size, NULL, &none, &error), INPUT_ERROR, "NULL");
    REFUSED(pumice_load_fd(archive, BEFORE, 0, NULL, &none, &error), FILE_ERROR, "checksum");
    REFUSED(pumice_load_fd(archive, BEFORE, size + AFTER + 1, NULL, &none, &error), FILE_ERROR, "shorter");
    REFUSED(pumice_load_fd(archive, UINT64_MAX, 2, NULL, &none, &error), FILE_ERROR, "shorter");
    close(archive);
    free(memset(bytes, 0, size + 1));
    REFUSED(pumice_load_fd(archive, 0, 0, NULL, &none, &error), FILE_ERROR, "descriptor");
    CHECK(!none);
    for (int i = 0; i < 2; i++) {
        CHECK(count(programs[i], 1) == 11 && !pumice_reset(programs[i], &error) && count(programs[i], 2) == 12);
        pumice_free(programs[i]);
    }
}

static void names(void)
{
    pumice_program *cell = load("cell.pumice");
    const char *wanted[] = {"0.hidden", "0.same", "0.parts.0", "0.parts.1", "out4"};
    pumice_tensor form;
    for (int i = 0; i < 5; i++)
        CHECK(!strcmp(pumice_output(cell, NULL, i, NULL), wanted[i]) &&
              pumice_output_index(cell, NULL, wanted[i]) == i);
    CHECK(pumice_output(cell, NULL, 0, &form) && form.rank == 2 && form.shape[0] == -1 && form.shape[1] == 2);
    CHECK(!pumice_output(cell, NULL, 5, &form) && pumice_output_index(cell, NULL, "x") == -1);
    CHECK(pumice_input_index(cell, NULL, "h") == 1 && pumice_input_index(cell, "absent", "h") == -1);

    float calls = 0, room[4];
    pumice_binding in[] = {
        {"calls", {PUMICE_FLOAT32, 1, {1}, &calls}}, {"h", PAIRS(2, 1, 1, 1, 1)}, {"x", PAIRS(2, 1, 2, 3, 4)}};
    pumice_binding out[] = {{"0.parts.1"}, {"0.hidden", {.data = room}, .capacity = 15}, {"out4"}};
    REFUSED(pumice_call(cell, NULL, in, 3, out, 3, &error), INPUT_ERROR, "has 16 bytes, and there is room for 15");
    REFUSED(pumice_call(cell, NULL, in, 3, &(pumice_binding){"y"}, 1, &error), INPUT_ERROR, "0.hidden, 0.same");
    in[0].name = "h";
    REFUSED(pumice_call(cell, NULL, in, 3, NULL, 0, &error), INPUT_ERROR, "'h' is bound twice");
    in[0].name = "call";
    REFUSED(pumice_call(cell, NULL, in, 3, NULL, 0, &error), INPUT_ERROR, "no input 'call'. Name one of: x, h, calls");
    in[0].name = "calls", out[1].capacity = 16;
    OK(pumice_call(cell, NULL, in, 3, NULL, 0, &error));
    OK(pumice_call(cell, NULL, in, 3, out, 3, &error));
    HOLDS(out[0].tensor.data, 8, 12);
    HOLDS(room, 3, 5, 7, 9);
    CHECK(calls == 2 && out[1].tensor.data == room && out[1].tensor.shape[0] == 2 &&
          *(int64_t *)out[2].tensor.data == 2);
    pumice_free(cell);
}

static void buffers(void)
{
    pumice_program *cell = load("cell.pumice"), *counter = load("counter.pumice");
    pumice_buffer *x = buffer_with(cell, &(pumice_tensor)PAIRS(2, 1, 2, 3, 4)), *same = buffer_with(counter, NULL);
    pumice_buffer *h = buffer_with(cell, &(pumice_tensor)PAIRS(2, 0, 0, 0, 0));
    pumice_buffer *calls = buffer_with(cell, &(pumice_tensor){PUMICE_FLOAT32, 1, {1}, &(float){0}});
    pumice_binding in[] = {{.buffer = x}, {.buffer = same}, {.buffer = calls}};
    pumice_binding out[] = {{.buffer = h}, {.buffer = same}, {"0.hidden"}, {"0.same"}};
    REFUSED(pumice_call(cell, NULL, in, 3, out, 4, &error), INPUT_ERROR,
            "Nothing has been put in the buffer of input 'h'");
    in[1].buffer = h;
    REFUSED(pumice_call(cell, NULL, in, 3, &(pumice_binding){.buffer = calls}, 1, &error), INPUT_ERROR, "twice");
    for (int round = 0; round < 3; round++)
        OK(pumice_call(cell, NULL, in, 3, out, 4, &error));
    HOLDS(contents(h), 6, 12, 18, 24);
    HOLDS(out[2].tensor.data, 6, 12, 18, 24);
    HOLDS(contents(same), 1, 2, 3, 4);
    HOLDS(out[3].tensor.data, 1, 2, 3, 4);
    HOLDS(contents(calls), 3);
    CHECK(!out[0].tensor.data && out[0].tensor.shape[0] == 2 && pumice_buffer_tensor(same)->rank == 2);
    REFUSED(pumice_download(h, &(float){0}, 4, &error), INPUT_ERROR, "holds 16 bytes");
    REFUSED(pumice_upload(h, &(pumice_tensor){PUMICE_FLOAT32, 65}, &error), INPUT_ERROR, "invalid");

    /* They grow, take what was on the host, and outlive the program that they were made from. */
    in[0] = in[1] = (pumice_binding){NULL, PAIRS(4, 1, 1, 1, 1, 1, 1, 1, 2)};
    OK(pumice_call(cell, NULL, in, 3, out, 2, &error));
    pumice_free(cell);
    HOLDS(contents(h), 3, 3, 3, 3, 3, 3, 3, 6);
    HOLDS(contents(same), 1, 1, 1, 1, 1, 1, 1, 2);

    /* A call that fails on the device leaves its buffer as it was. */
    int32_t indices[8] = {0, 1, 2, 3, 4, 5, 6, 8};
    OK(pumice_upload(x, &(pumice_tensor)EIGHT(1), &error));
    in[0].buffer = x, in[1].tensor = (pumice_tensor){PUMICE_INT32, 1, {8}, indices};
    REFUSED(pumice_call(counter, "both", in, 2, &(pumice_binding){.buffer = x}, 1, &error), INPUT_ERROR, "index 8");
    HOLDS(contents(x), 1, 1, 1, 1, 1, 1, 1, 1);
    indices[7] = 0;
    OK(pumice_call(counter, "both", in, 2, &(pumice_binding){.buffer = x}, 1, &error));
    CHECK(count(counter, 0) == 11);
    pumice_free(counter);
    HOLDS(contents(x), 10, 11, 12, 13, 14, 15, 16, 10);
    pumice_free_buffer(x), pumice_free_buffer(h), pumice_free_buffer(same), pumice_free_buffer(calls);
}

typedef struct {
    pumice_program *program;
    pumice_binding in, out;
    atomic_int left;
} chain;

static void go_on(void *context)
{
    chain *c = context;
    if (pumice_wait(c->program, NULL) ||
        (--c->left && pumice_start(c->program, "accumulate", &c->in, 1, &c->out, 1, go_on, c, NULL)))
        exit(71);
}

static void background(void)
{
    chain chains[3];
    float one[8] = {1};
    for (chain *c = chains; c < chains + 3; c++) {
        *c = (chain){load("counter.pumice"), {NULL, {PUMICE_FLOAT32, 1, {8}, one}}, {0}, 40};
        OK(pumice_start(c->program, "accumulate", &c->in, 1, &c->out, 1, go_on, c, &error));
    }
    for (chain *c = chains; c < chains + 3; c++) {
        while (c->left)
            usleep(1000);
        CHECK(*(float *)c->out.tensor.data == 51);
    }

    pumice_program *counter = chains[0].program;
    pumice_binding *in = &chains[0].in, out = {0};
    REFUSED(pumice_wait(counter, &error), INPUT_ERROR, "no call to wait for");
    OK(pumice_start(counter, "both", in, 1, &out, 1, NULL, NULL, &error));
    REFUSED(pumice_reset(counter, &error), INPUT_ERROR, "busy");
    REFUSED(pumice_call(counter, "accumulate", in, 1, NULL, 0, &error), INPUT_ERROR, "busy");
    while (pumice_is_running(counter))
        usleep(1000);
    REFUSED(pumice_wait(counter, &error), INPUT_ERROR, "takes 2 inputs");

    pumice_interrupt(counter); /* No call hears this one. */
    CHECK(count(counter, 0) == 50);
    OK(pumice_start(counter, "endless", in, 1, NULL, 0, NULL, NULL, &error));
    usleep(20000);
    CHECK(pumice_is_running(counter));
    pumice_interrupt(counter);
    REFUSED(pumice_wait(counter, &error), INTERRUPTED, "interrupted");
    CHECK(count(counter, 0) == 50);
    OK(pumice_start(counter, "endless", in, 1, NULL, 0, NULL, NULL, &error));
    for (int i = 0; i < 3; i++)
        pumice_free(chains[i].program);
}

static void state(void)
{
    pumice_program *counter = load("counter.pumice");
    pumice_tensor form;
    float head[2];
    CHECK(!strcmp(pumice_state(counter, 1, &form), "head") && form.shape[1] == 2 && !pumice_state(counter, 2, NULL));
    OK(pumice_set_state(counter, "head", &(pumice_tensor)PAIRS(1, 100, 200), &error));
    REFUSED(pumice_set_state(counter, "head", &(pumice_tensor)EIGHT(0), &error), INPUT_ERROR, "float32[1, 2]");
    REFUSED(pumice_get_state(counter, "foot", head, 8, &error), INPUT_ERROR, "no tensor 'foot'");
    REFUSED(pumice_get_state(counter, "head", head, 7, &error), INPUT_ERROR, "room for 7");
    CHECK(count(counter, 1) == 101 && !pumice_get_state(counter, "head", head, 8, &error));
    HOLDS(head, 101, 201);
    OK(pumice_save_state(counter, "état 状態", &error));
    CHECK(count(counter, 1) == 102 && !pumice_load_state(counter, "état 状態", &error) && count(counter, 0) == 101);
    pumice_free(counter);
}

int main(int argc, char **argv)
{
#define SCENARIO(name)           \
    if (!strcmp(argv[i], #name)) \
    name(), puts(#name " passed")
    for (int i = 1; i < argc; i++) {
        SCENARIO(loading);
        SCENARIO(names);
        SCENARIO(buffers);
        SCENARIO(background);
        SCENARIO(state);
    }
}
