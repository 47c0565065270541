/* The logical device, and submitting work. */
#include "gpu.h"

bool pm_open_device(gpu *g, uint32_t features, pumice_error *error)
{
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
    g->addresses = chain.addresses.bufferDeviceAddress;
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
    CREATE(g, g->device, g->CreateDevice(g->adapter, &info, NULL, &g->device), "open the device", error);
    g->GetDeviceQueue(g->device, g->queue_family, 0, &g->queue);
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    CREATE(g, g->fence, g->CreateFence(g->device, &fence, NULL, &g->fence), "create a fence", error);
    return pm_new_commands(g, &g->transfer_pool, &g->transfers, error);
}

void pm_close_device(gpu *g)
{
    if (g->device) {
        g->DestroyCommandPool(g->device, g->transfer_pool, NULL);
        g->DestroyFence(g->device, g->fence, NULL);
        g->DestroyDevice(g->device, NULL);
    }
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

bool pm_submit(gpu *g, const VkCommandBuffer *pieces, size_t count, pumice_error *error)
{
    VkResult result = g->ResetFences(g->device, 1, &g->fence);
    for (size_t i = 0; i < count && result == VK_SUCCESS; i++) {
        VkSubmitInfo info = {
            .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &pieces[i]};
        result = g->QueueSubmit(g->queue, 1, &info, i + 1 == count ? g->fence : VK_NULL_HANDLE);
    }
    if (result == VK_SUCCESS)
        while ((result = g->WaitForFences(g->device, 1, &g->fence, VK_TRUE, UINT64_MAX)) == VK_TIMEOUT)
            ;
    if (result < VK_SUCCESS)
        g->QueueWaitIdle(g->queue);
    return pm_check(g, result, "run the program", error);
}

bool pm_begin_transfers(gpu *g, pumice_error *error)
{
    TRY(pm_check(g, g->ResetCommandPool(g->device, g->transfer_pool, 0), "record commands", error));
    return pm_begin(g, g->transfers, error);
}

bool pm_run_transfers(gpu *g, pumice_error *error)
{
    TRY(pm_check(g, g->EndCommandBuffer(g->transfers), "record commands", error));
    return pm_submit(g, &g->transfers, 1, error);
}

static VkAccessFlags accesses(VkPipelineStageFlags stages)
{
    return (stages & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT
                                                          : 0) |
           (stages & VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT : 0) |
           (stages & VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT ? VK_ACCESS_INDIRECT_COMMAND_READ_BIT : 0) |
           (stages & VK_PIPELINE_STAGE_HOST_BIT ? VK_ACCESS_HOST_READ_BIT : 0);
}

void pm_barrier(const gpu *g, VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after)
{
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, accesses(before), accesses(after)};
    g->CmdPipelineBarrier(commands, before, after, 0, 1, &barrier, 0, NULL, 0, NULL);
}
