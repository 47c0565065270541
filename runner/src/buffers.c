/* Tensors that stay on the device between calls. */
#include "program.h"

pumice_status pumice_create_buffer(const pumice_program *p, pumice_buffer **out, pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    pumice_buffer *b = NULL;
    if (!p || !out)
        pm_report(error, PUMICE_INPUT_ERROR, "The program, or the place for the buffer, is NULL.");
    else if (!(b = calloc(1, sizeof *b)))
        (void)OUT_OF_MEMORY(error);
    else if (!pm_share_device(&p->gpu, &b->gpu, error))
        pumice_free_buffer(b);
    if (out)
        *out = error->status == PUMICE_OK ? b : NULL;
    return error->status;
}

void pumice_free_buffer(pumice_buffer *b)
{
    if (!b)
        return;
    buffer *all[] = {&b->now, &b->next, &b->uploads, &b->downloads};
    for (size_t i = 0; i < COUNT(all); i++)
        pm_destroy_buffer(&b->gpu, all[i]);
    pm_close_device(&b->gpu);
    pm_stop_vulkan(&b->gpu);
    free(b);
}

bool pm_fill_next(pumice_buffer *b, const void *data, size_t size, pumice_error *error)
{
    return pm_reserve(&b->gpu, &b->next, size, DEVICE_MEMORY, error) &&
           pm_write_buffer(&b->gpu, &b->next, 0, data, size, &b->uploads, error);
}

void pm_take_next(pumice_buffer *b, const pumice_tensor *form)
{
    buffer old = b->now;
    b->now = b->next;
    b->next = old;
    b->tensor = *form;
    b->tensor.data = NULL;
    b->is_filled = true;
}

static bool upload(pumice_buffer *b, const pumice_tensor *tensor, pumice_error *error)
{
    if (!b || !tensor)
        return FAIL(error, PUMICE_INPUT_ERROR, "The buffer, or the tensor, is NULL.");
    bool has_form = pumice_dtype_size(tensor->dtype) && tensor->rank >= 0 && tensor->rank <= PUMICE_MAX_RANK;
    int64_t bytes = has_form ? pm_tensor_bytes(tensor) : UNKNOWN;
    if (bytes == UNKNOWN || (uint64_t)bytes > SIZE_MAX / 2 || (bytes && !tensor->data))
        return FAIL(error, PUMICE_INPUT_ERROR, "The tensor has an invalid dtype or shape, or no data.");
    TRY(pm_check_device(&b->gpu, error) && pm_fill_next(b, tensor->data, (size_t)bytes, error));
    pm_take_next(b, tensor);
    return true;
}

pumice_status pumice_upload(pumice_buffer *b, const pumice_tensor *tensor, pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    upload(b, tensor, error);
    return error->status;
}

pumice_status pumice_download(pumice_buffer *b, void *data, size_t capacity, pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    size_t bytes = b && b->is_filled ? (size_t)pm_tensor_bytes(&b->tensor) : 0;
    if (!b || !b->is_filled)
        pm_report(error, PUMICE_INPUT_ERROR, "The buffer is NULL, or nothing has been put in it.");
    else if (bytes > (data ? capacity : 0))
        pm_report(error, PUMICE_INPUT_ERROR, "The buffer holds %zu bytes, and there is room for %zu.", bytes,
                  data ? capacity : 0);
    else if (pm_check_device(&b->gpu, error))
        pm_read_buffer(&b->gpu, &b->now, 0, data, bytes, &b->downloads, error);
    return error->status;
}

const pumice_tensor *pumice_buffer_tensor(const pumice_buffer *b) { return b && b->is_filled ? &b->tensor : NULL; }
