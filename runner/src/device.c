/* The logical device, and submitting work. */
#include "gpu.h"

/* With every feature that a plan might need, since later programs share it. */
static bool create_device(gpu *g, VkDevice *out, pumice_error *error)
{
    const uint32_t features = g->features;
    feature_chain chain;
    pm_query_features(g, features, &chain);
    /* The rest of the core's would cost time, robust buffer access above all. */
    chain.core.features = (VkPhysicalDeviceFeatures){
        .shaderInt16 = !!(features & BIT(FEATURE_INT16)),
        .shaderInt64 = !!(features & BIT(FEATURE_INT64)),
        .shaderFloat64 = !!(features & BIT(FEATURE_FLOAT64)),
    };
    chain.addresses.bufferDeviceAddressCaptureReplay = chain.addresses.bufferDeviceAddressMultiDevice = VK_FALSE;
    chain.matrix.parts[1] = VK_FALSE; /* Robust access again. */
    VkDeviceQueueCreateInfo queue = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
        .queueFamilyIndex = g->queue_family,
        .queueCount = 1,
        .pQueuePriorities = &(float){1},
    };
    VkDeviceCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .pNext = &chain.core,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &queue,
        .enabledExtensionCount = chain.extension_count,
        .ppEnabledExtensionNames = chain.extensions,
    };
    return pm_check(g, g->CreateDevice(g->adapter, &info, NULL, out), "open the device", error);
}

static bool join_device(gpu *g, pumice_error *error)
{
    shared_device *found = g->vulkan->devices;
    while (found && (found->adapter != g->adapter || found->lost))
        found = found->next;
    if (!found) {
        found = calloc(1, sizeof *found);
        if (!(found ? create_device(g, &found->device, error) : OUT_OF_MEMORY(error))) {
            free(found);
            return false;
        }
        found->adapter = g->adapter;
        found->next = g->vulkan->devices;
        g->vulkan->devices = found;
    }
    (g->shared = found)->users++;
    g->addresses = g->features & BIT(FEATURE_MATRIX2);
    g->GetDeviceQueue(g->device = found->device, g->queue_family, 0, &g->queue);
    return true;
}

static bool create_own_parts(gpu *g, pumice_error *error)
{
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    CREATE(g, g->fence, g->CreateFence(g->device, &fence, NULL, &g->fence), "create a fence", error);
    return pm_new_commands(g, &g->transfer_pool, &g->transfers, error) &&
           pm_new_commands(g, &g->transfer_pool, &g->returns, error);
}

bool pm_open_device(gpu *g, pumice_error *error)
{
    pm_lock();
    bool joined = join_device(g, error);
    pm_unlock();
    return joined && create_own_parts(g, error);
}

bool pm_share_device(const gpu *from, gpu *to, pumice_error *error)
{
    memcpy(to, from, offsetof(gpu, fence));
    to->extensions.at = NULL, to->matrix_shapes.at = NULL; /* They are in the program's memory. */
    pm_lock();
    to->vulkan->users++;
    to->shared->users++;
    pm_unlock();
    return create_own_parts(to, error);
}

void pm_close_device(gpu *g)
{
    if (!g->shared)
        return;
    g->DestroyCommandPool(g->device, g->transfer_pool, NULL);
    g->DestroyFence(g->device, g->fence, NULL);
    pm_lock();
    if (!--g->shared->users) {
        shared_device **link = &g->vulkan->devices;
        while (*link != g->shared)
            link = &(*link)->next;
        *link = g->shared->next;
        g->DestroyDevice(g->device, NULL);
        free(g->shared);
    }
    pm_unlock();
}

bool pm_new_commands(gpu *g, VkCommandPool *from, VkCommandBuffer *commands, pumice_error *error)
{
    if (!*from) {
        VkCommandPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                        .queueFamilyIndex = g->queue_family};
        CREATE(g, *from, g->CreateCommandPool(g->device, &info, NULL, from), "create a command pool", error);
    }
    VkCommandBufferAllocateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = *from, .commandBufferCount = 1};
    return pm_check(g, g->AllocateCommandBuffers(g->device, &info, commands), "allocate a command buffer", error);
}

bool pm_begin(gpu *g, VkCommandBuffer commands, pumice_error *error)
{
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    return pm_check(g, g->BeginCommandBuffer(commands, &info), "record commands", error);
}

bool pm_submit(gpu *g, VkCommandBuffer before, const VkCommandBuffer *pieces, size_t count, VkCommandBuffer after,
               pumice_error *error)
{
    VkResult result = g->ResetFences(g->device, 1, &g->fence);
    for (size_t i = 0; i < count && result == VK_SUCCESS; i++) {
        const VkCommandBuffer batch[] = {before, pieces[i], after};
        bool is_last = i + 1 == count, has_before = before && !i;
        VkSubmitInfo info = {
            .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
            .commandBufferCount = 1u + has_before + (after && is_last),
            .pCommandBuffers = batch + !has_before,
        };
        pm_lock();
        result = g->QueueSubmit(g->queue, 1, &info, is_last ? g->fence : VK_NULL_HANDLE);
        pm_unlock();
    }
    if (result == VK_SUCCESS)
        while ((result = g->WaitForFences(g->device, 1, &g->fence, VK_TRUE, UINT64_MAX)) == VK_TIMEOUT)
            ;
    if (result < VK_SUCCESS) {
        pm_lock();
        g->QueueWaitIdle(g->queue);
        pm_unlock();
    }
    return pm_check(g, result, "run the program", error);
}

bool pm_reset_transfers(gpu *g, pumice_error *error)
{
    return pm_check(g, g->ResetCommandPool(g->device, g->transfer_pool, 0), "record commands", error);
}

bool pm_begin_transfers(gpu *g, pumice_error *error)
{
    return pm_reset_transfers(g, error) && pm_begin(g, g->transfers, error);
}

bool pm_run_transfers(gpu *g, pumice_error *error)
{
    TRY(pm_check(g, g->EndCommandBuffer(g->transfers), "record commands", error));
    return pm_submit(g, NULL, &g->transfers, 1, NULL, error);
}

static VkAccessFlags accesses(VkPipelineStageFlags stages)
{
    return (stages & COMPUTE ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT : 0) |
           (stages & TRANSFER ? VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT : 0) |
           (stages & INDIRECT ? VK_ACCESS_INDIRECT_COMMAND_READ_BIT : 0) |
           (stages & HOST ? VK_ACCESS_HOST_READ_BIT : 0);
}

void pm_barrier(const gpu *g, VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after)
{
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, accesses(before), accesses(after)};
    g->CmdPipelineBarrier(commands, before, after, 0, 1, &barrier, 0, NULL, 0, NULL);
}
