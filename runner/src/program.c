/* Loading and freeing a program. */
#include "program.h"

#define SIZE_LIST(p, list, length, error) \
    (TAKE((list).at, &(p)->memory, length, error) && ((list).count = (length), true))

static bool size_lists(pumice_program *p, pumice_error *error)
{
    const plan *chosen = p->plan;
    size_t arenas = 0, inputs = 0, outputs = 0, images = 0;
    FOR (const segment *, stage, chosen->segments) {
        arenas = MAX(arenas, (*stage)->arenas.count);
        inputs = MAX(inputs, (*stage)->inputs.count);
        outputs = MAX(outputs, (*stage)->outputs.count);
        images = MAX(images, (*stage)->images.count);
    }
    for (size_t kind = 0; kind < COUNT(p->images); kind++)
        TRY(SIZE_LIST(p, p->images[kind], images, error));
    return SIZE_LIST(p, p->arenas, arenas, error) && SIZE_LIST(p, p->inputs, inputs, error) &&
           SIZE_LIST(p, p->outputs, outputs, error) && SIZE_LIST(p, p->pipelines, chosen->kernels.count, error) &&
           SIZE_LIST(p, p->weights, chosen->weights.count, error) &&
           SIZE_LIST(p, p->state, chosen->state.count, error) && SIZE_LIST(p, p->undo, chosen->state.count, error) &&
           SIZE_LIST(p, p->weight_images, chosen->images.count, error);
}

static bool write_blocks(gpu *g, const block *blocks, buffer *buffers, size_t count, pumice_error *error)
{
    buffer staging = {0};
    bool written = true;
    for (size_t i = 0; written && i < count; i++)
        written = (buffers[i].size || pm_create_buffer(g, blocks[i].size, DEVICE_MEMORY, &buffers[i], error)) &&
                  pm_write_block(g, &blocks[i], &buffers[i], &staging, error);
    pm_destroy_buffer(g, &staging);
    return written;
}

static bool write_images(pumice_program *p, pumice_error *error)
{
    const image_form *forms = p->plan->images.at;
    for (size_t i = 0; i < p->weight_images.count; i++)
        p->weight_images.at[i] = (image){.size = (uint64_t)forms[i].size.value, .texel = forms[i].texel};
    buffer staging = {0};
    bool written = pm_create_images(&p->gpu, p->weight_images.at, p->weight_images.count, false, error);
    for (size_t i = 0; written && i < p->weight_images.count; i++)
        written = pm_write_image(&p->gpu, forms[i].blob, &p->weight_images.at[i], &staging, error);
    pm_destroy_buffer(&p->gpu, &staging);
    return written;
}

static bool load(pumice_program *p, const mapping *file, const pumice_options *options, pumice_error *error)
{
    gpu *g = &p->gpu;
    const char *selector = options && options->device ? options->device : getenv("PUMICE_DEVICE");
    TRY(pm_read_bundle(file->data, file->size, &p->memory, &p->bundle, error));
    TRY(pm_start_vulkan(g, error) && pm_choose_adapter(g, selector ? selector : "", &p->memory, error));
#ifdef PUMICE_TESTING /* Lets tests take a discrete GPU's paths on a software driver. */
    g->unified &= !getenv("PUMICE_STAGE_ALL");
#endif
    TRY((p->plan = pm_best_plan(g, &p->bundle, error)) && size_lists(p, error));
    TRY(pm_open_device(g, error));
    TRY(pm_create_pipelines(g, p->plan, options ? options->pipeline_cache : NULL, p->pipelines.at, error));
    TRY(pm_create_buffer(g, 16, HOST_MEMORY, &p->status, error) && write_images(p, error));
    TRY(write_blocks(g, p->plan->weights.at, p->weights.at, p->weights.count, error));
    return write_blocks(g, p->plan->state.at, p->state.at, p->state.count, error);
}

static bool copy_blob(pumice_program *p, const mapping *file, const blob *borrowed, pumice_error *error)
{
    blob *own = &p->bundle.blobs.at[borrowed - p->bundle.blobs.at];
    uint8_t *copy;
    if ((uintptr_t)own->data - (uintptr_t)file->data > file->size)
        return true;
    TRY(TAKE(copy, &p->memory, own->size, error));
    own->data = memcpy(copy, own->data, own->size);
    return true;
}

static bool copy_constants(pumice_program *p, const mapping *file, const method *owner, pumice_error *error)
{
    FOR (const value, each, owner->values)
        TRY(!each->blob || owner->host_operator || copy_blob(p, file, each->blob, error));
    FOR (const method, variant, owner->variants)
        TRY(copy_constants(p, file, variant, error));
    return true;
}

/* Keeps the little that calls and resets read, so that nothing that becomes of the file can harm them. */
static bool leave_file(pumice_program *p, const mapping *file, pumice_error *error)
{
    FOR (const block, each, p->plan->state)
        FOR (const placement, part, each->contents)
            TRY(copy_blob(p, file, part->blob, error));
    FOR (const method, owner, p->plan->methods)
        TRY(copy_constants(p, file, owner, error));
    return true;
}

/* Goes on from an error in finding the file, if there was one. */
static pumice_status create(const mapping *file, const pumice_options *options, pumice_program **program,
                            pumice_error *error)
{
    pumice_program *p = NULL;
    if (!program || !file->data)
        pm_report(error, PUMICE_INPUT_ERROR, "The file to load, or the place for the program, is NULL.");
    else if (!(p = calloc(1, sizeof *p)))
        (void)OUT_OF_MEMORY(error);
    else if (!load(p, file, options, error) || !leave_file(p, file, error))
        pumice_free(p);
    if (program)
        *program = error->status == PUMICE_OK ? p : NULL;
    return error->status;
}

pumice_status pumice_load(const char *path, const pumice_options *options, pumice_program **program,
                          pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    mapping file = {0};
    const char *problem = path ? pm_map_file(path, &file) : NULL;
    if (problem)
        pm_report(error, PUMICE_FILE_ERROR, "Cannot read %s: %s.", path, problem);
    create(&file, options, program, error);
    pm_unmap(&file);
    return error->status;
}

pumice_status pumice_load_fd(int descriptor, uint64_t offset, uint64_t size, const pumice_options *options,
                             pumice_program **program, pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    mapping file = {0};
    const char *problem = pm_map_descriptor(descriptor, offset, size, &file);
    if (problem)
        pm_report(error, PUMICE_FILE_ERROR, "Cannot read the file with descriptor %d: %s.", descriptor, problem);
    create(&file, options, program, error);
    pm_unmap(&file);
    return error->status;
}

pumice_status pumice_load_memory(const void *data, size_t size, const pumice_options *options, pumice_program **program,
                                 pumice_error *given)
{
    pumice_error spare;
    return create(&(mapping){data, size, 0}, options, program, pm_enter(given, &spare));
}

pumice_status pumice_reset(pumice_program *p, pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    if (pm_is_ready(p, error))
        write_blocks(&p->gpu, p->plan->state.at, p->state.at, p->state.count, error);
    return error->status;
}

static void destroy_buffers(gpu *g, buffer *buffers, size_t count)
{
    while (count--)
        pm_destroy_buffer(g, &buffers[count]);
}

static void destroy_edges(gpu *g, edge *edges, size_t count)
{
    while (count--) {
        pm_destroy_buffer(g, &edges[count].bound);
        pm_destroy_buffer(g, &edges[count].staging);
    }
}

/* Backwards, since the first of those that share memory holds it. */
static void destroy_images(gpu *g, image *images, size_t count)
{
    while (count--)
        pm_destroy_image(g, &images[count]);
}

void pumice_free(pumice_program *p)
{
    if (!p)
        return;
    pumice_interrupt(p);
    pumice_wait(p, NULL);
    gpu *g = &p->gpu;
    if (g->device) {
        pm_forget_recordings(p);
        FOR (pipeline, each, p->pipelines)
            pm_destroy_pipeline(g, each);
        destroy_buffers(g, p->weights.at, p->weights.count);
        destroy_buffers(g, p->state.at, p->state.count);
        destroy_buffers(g, p->undo.at, p->undo.count);
        destroy_buffers(g, p->arenas.at, p->arenas.count);
        destroy_buffers(g, &p->status, 1);
        destroy_edges(g, p->inputs.at, p->inputs.count);
        destroy_edges(g, p->outputs.at, p->outputs.count);
        destroy_images(g, p->weight_images.at, p->weight_images.count);
        for (size_t kind = 0; kind < COUNT(p->images); kind++)
            destroy_images(g, p->images[kind].at, p->images[kind].count);
    }
    pm_close_device(g);
    pm_stop_vulkan(g);
    pm_release(&p->results);
    pm_release(&p->memory);
    free(p);
}
